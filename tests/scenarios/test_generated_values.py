"""A chart's random values change only when its own files or values do."""

import subprocess

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, chart, hook, states
from tests.support.charts import PASSWORD
from tests.support.fleets import Fleet
from tests.support.removals import alive, held, ledger_secrets, synced

pytestmark = pytest.mark.usefixtures("tools")

STAMPED = o.config_map("stamped", at="{{ now | unixEpoch }}", v="{{ .Values.v }}")
NAMED_AT_RANDOM = o.service_account("job-{{ randAlpha 8 | lower }}")
SERVICE = (
    "apiVersion: v1\nkind: Service\nmetadata: {name: '{{ .Release.Name }}'}\nspec: {ports: [{port: 80}]}\n"
)


def password(app):
    return Space(app.server, app.namespace).secret("db")["password"]


def lose_ledger(app):
    for name in ledger_secrets(app.server, app.namespace):
        app.delete("Secret", name)


def test_no_option_changes_a_generated_value(cli, repo, server, tmp_path):
    fleet, options = Fleet(server, tmp_path, repo, {"one": {}}), {}
    space = Space(server, fleet.namespaces["one"])
    templates = {"db": PASSWORD, "stamped": STAMPED, "job": NAMED_AT_RANDOM}

    def generated():
        repo.commit(chart("db", templates, fleet=options))
        fleet.write()
        assert held(synced(cli, "--config", fleet.path)) == {}
        return space.secret("db"), space.data("stamped")["at"], space.names("ServiceAccount")

    first = generated()
    fleet.repo_spec = {"keepResources": True, "correctDrift": {"enabled": True, "force": True}}
    assert generated() == first
    options |= {"allowEmpty": True, "forceSyncGeneration": 2, "helm": {"skipSchemaValidation": True}}
    options |= {"diff": {"comparePatches": [{"kind": "Service", "jsonPointers": ["/spec"]}]}}
    assert generated() == first

    options["helm"]["values"] = {"v": "2"}
    assert generated()[0] != first[0]


def test_an_edit_that_does_not_show_in_the_output_keeps_the_password(app):
    app.repo.commit(chart("db", {"db": PASSWORD}))
    app.cli("sync")
    first = password(app)

    app.repo.commit(
        chart("db", {"db": "# A comment.\n" + PASSWORD}, fleet={"helm": {"values": {"unused": 1}}})
    )
    app.cli("sync")

    assert password(app) == first


def test_a_lost_ledger_keeps_the_password_and_gives_it_to_a_missing_copy(app):
    url = "apiVersion: v1\nkind: Secret\nmetadata: {name: url}\nstringData: {url: 'db://app:{{ $p }}@db'}\n"
    shared = "{{ $p := randAlphaNum 16 }}\n" + PASSWORD.replace("randAlphaNum 16", "$p") + "---\n" + url
    app.repo.commit(chart("db", {"db": shared, "settings": o.config_map("settings", colour="red")}))
    app.cli("sync")
    first = password(app)
    lose_ledger(app)
    app.delete("Secret", "url")
    app.patch("ConfigMap", "settings", {"data": {"colour": "drifted"}})

    app.cli("sync")

    assert password(app) == first and app.get("ConfigMap", "settings", "data") == {"colour": "red"}
    assert Space(app.server, app.namespace).secret("url") == {"url": f"db://app:{first}@db"}


def test_a_lost_ledger_runs_no_install_hook_and_keeps_a_hooks_password(cli, app):
    as_hook = PASSWORD.replace(
        "{name: db}", "{name: db, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}}"
    )
    files = chart("db", {"db": as_hook, "settings": o.config_map("settings")})
    app.repo.commit(files)
    app.cli("sync")
    first = password(app)
    lose_ledger(app)

    app.repo.commit({"db/templates/wipe.yaml": hook("wipe", "pre-install")})
    synced(cli, *app.source)

    assert password(app) == first and app.get("Job", "wipe") is None


def test_taking_over_from_helm_and_from_another_repository_keeps_the_password(app, server, environment):
    files = chart("db", {"db": PASSWORD}, fleet={"helm": {"releaseName": "db", "takeOwnership": True}})
    app.repo.commit(files)
    install = ["helm", "install", "db", app.repo.path / "db", "--namespace", app.namespace]
    subprocess.run(install, env=environment(), check=True, capture_output=True)
    first = password(app)

    app.cli("sync")
    assert password(app) == first
    app.cli("sync", "--name", "successor", "--approve")
    assert password(app) == first
    assert "successor" in app.get("Secret", "db", "metadata", "labels", "reconciler.gitops/repo")


def test_reverting_a_release_that_was_rolled_back_keeps_the_password(app):
    def release(**templates):
        files = chart("db", {"db": PASSWORD, **templates}, fleet={"helm": {"atomic": True}})
        app.repo.commit({"db": None} if (app.repo.path / "db").exists() else {})
        app.repo.commit(files)

    release()
    app.cli("sync")
    first = password(app)
    release(bad=o.service("bad", port=0))
    assert "rolled back" in app.cli("sync", status=1)

    release()
    app.cli("sync")

    assert password(app) == first


def test_a_renamed_chart_says_how_to_pin_its_release_name_and_is_not_installed_twice(cli, app):
    app.repo.commit(chart("old", {"service": SERVICE, "db": PASSWORD}))
    app.cli("sync")
    first, pin = password(app), "add `helm: {releaseName: repo-old}` to new/fleet.yaml"

    app.repo.move("old", "new")
    assert pin in cli("plan", app.repo.path, "--base", "HEAD~1").stdout
    app.run()
    assert pin in cli("status").stdout and pin in cli("explain", "repo-new").stdout
    app.daemon.stop()

    lose_ledger(app)
    assert pin in app.cli("sync")
    assert alive(app.server, "Service", app.namespace).keys() == {"repo-old"} and password(app) == first

    app.repo.commit({"new/fleet.yaml": {"helm": {"releaseName": "repo-old"}}})
    assert states(cli("sync", *app.source, "-o", "json")) == {"repo-new": ("Ready", "")}
    assert password(app) == first


def test_a_release_name_that_no_ledger_or_mark_has_any_more_is_asked_for(app):
    app.repo.commit(chart("db", {"service": SERVICE}, fleet={"helm": {"releaseName": "former"}}))
    app.cli("sync")
    lose_ledger(app)

    app.repo.commit({"db/fleet.yaml": "{}"})

    assert "set helm.releaseName" in app.cli("sync", status=1)
    assert alive(app.server, "Service", app.namespace).keys() == {"former"}
