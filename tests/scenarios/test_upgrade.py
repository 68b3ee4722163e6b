"""A ledger and a state directory that the first release wrote, taken from this repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, chart, raw
from tests.support.charts import PASSWORD, config_map_if, finds
from tests.support.removals import alive, held, synced
from tests.support.wait import until

FIRST_RELEASE = "64912ca"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The environment in which `reconciler` is that release."""
    archive = ["git", "archive", FIRST_RELEASE, "reconciler"]
    done = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True)
    if done.returncode:
        pytest.skip(f"this clone's history lacks {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("first-release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
        tar.extractall(folder)
    return {"PYTHONPATH": folder}


def test_an_upgrade_writes_no_object_and_keeps_holds_pauses_and_passwords(
    first_release, app, cli, server, namespace, tools
):
    space, large = Space(server, namespace), o.config_map("large", text="x" * 300_000)
    setup = o.config_map("setup", annotations={"helm.sh/hook": "pre-install,pre-upgrade"})
    db = chart("db", {"db": PASSWORD, "setup": setup})
    kustomized = {"base/fleet.yaml": "{}", "base/a.yaml": o.config_map("a")}
    kustomized["base/kustomization.yaml"] = {"resources": ["a.yaml"]}
    app.repo.commit(
        db | kustomized | raw("data", large, o.pvc("held")) | raw("paused", o.config_map("paused", v="1"))
    )
    old = app.start(env=first_release)
    old.until_state("paused", "Ready")
    assert cli("pause", "repo-paused", env=first_release).returncode == 0
    app.repo.move("db", "store")
    app.repo.commit(raw("data", large) | raw("paused", o.config_map("paused", v="2")))
    old.until_state("store", "Ready", app.repo.head)
    until(lambda: held(old.status()))
    old.until_state("paused", "OutOfSync")
    old.stop()
    password, mark = space.secret("db"), server.audit_mark()

    running = app.start("--resync", "1s")

    running.until_state("store", "Ready", app.repo.head)
    running.until_state("paused", "OutOfSync")
    app.after_full_checks()
    written = {request.name for request in server.writes(mark)}
    assert all(name.startswith("reconciler-ledger-") for name in written) and written
    assert held(running.status()).keys() == {"held"} and space.data("paused") == {"v": "1"}

    running.until_state("store", "Ready", app.repo.commit({"store/fleet.yaml": {"keepResources": True}}))
    assert space.secret("db") == password and "held" in alive(server, "PersistentVolumeClaim", namespace)
    running.stop()
    assert "upgrade reconciler" in cli("sync", *app.source, env=first_release).stderr


def test_the_first_start_learns_what_a_random_chart_asks(first_release, app, cli, server, namespace, tools):
    server.create(o.config_map("foreign", namespace))
    templates = {"db": PASSWORD, "asked": config_map_if(finds("ConfigMap", "foreign"), "asked")}
    app.repo.commit(chart("shop", templates))
    assert cli("sync", *app.source, env=first_release).returncode == 0
    app.cli("sync")
    app.delete("ConfigMap", "foreign")

    app.repo.commit({"shop/templates/new.yaml": o.config_map("new")})

    assert held(synced(cli, *app.source)).keys() == {"asked"}


def test_an_edit_that_waits_at_the_upgrade_lands_and_keeps_the_password(first_release, app, cli, tools):
    url = PASSWORD.replace("{{ randAlphaNum 16 | quote }}", "'pg://{{ randAlphaNum 16 }}@{{ .Values.host }}'")
    app.repo.commit(chart("db", {"db": url}, fleet={"helm": {"values": {"host": "old"}}}))
    assert cli("sync", *app.source, env=first_release).returncode == 0
    space = Space(app.server, app.namespace)
    first = space.secret("db")["password"]

    app.repo.commit({"db/fleet.yaml": {"helm": {"values": {"host": "new"}}}})
    app.cli("sync")

    assert space.secret("db")["password"] == first.replace("@old", "@new")
