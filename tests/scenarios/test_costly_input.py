"""No input from a repository takes the daemon's time or memory without bound."""

import sys
from pathlib import Path

import pytest

from tests.support import objects as o
from tests.support.bundles import raw, until_message
from tests.support.wait import until

ALIASES = f"a: &a {'x' * 1000}\nb: &b [{', '.join(['*a'] * 50)}]\nc: [{', '.join(['*b'] * 50)}]\n"


def peak_mebibytes(running):
    status = Path(f"/proc/{running.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_aliases_in_many_files_and_in_many_bundles_are_refused_and_delete_nothing(app):
    app.repo.commit(raw("one", o.config_map("kept")))
    app.run()
    kept = app.uid("ConfigMap", "kept")

    app.repo.commit({f"one/f{number}.yaml": ALIASES for number in range(1000)})
    until_message(app.daemon, "one", "limit of 16 MiB")

    files = {}
    for number in range(400):
        widget = f"apiVersion: example.org/v1\nkind: Absent\nmetadata: {{name: w{number}}}\n{ALIASES}"
        files |= {f"many{number}/fleet.yaml": "", f"many{number}/a.yaml": widget}
    app.repo.commit(files)
    until_message(app.daemon, "", "limit of 64 MiB")

    app.repo.commit(raw("other", o.config_map("other", key="1")))
    app.until_data("other", {"key": "1"})
    assert app.uid("ConfigMap", "kept") == kept and peak_mebibytes(app.daemon) < 500


def test_a_pattern_that_would_backtrack_matches_at_once(app):
    patch = {"kind": "ConfigMap", "name": "^([a-z0-9]+-?)+-migrate$", "jsonPointers": ["/data/key"]}
    long_name = "payments-service-production-settings-europe-west"
    maps = o.config_map(long_name, key="git"), o.config_map("db-migrate", key="git", other="git")
    app.commit(*maps, options={"diff": {"comparePatches": [patch]}})
    app.run()

    app.patch("ConfigMap", long_name, {"data": {"key": "edited"}})
    app.patch("ConfigMap", "db-migrate", {"data": {"key": "edited", "other": "edited"}})
    app.until_data(long_name, {"key": "git"})
    app.until_data("db-migrate", {"key": "edited", "other": "git"})


def test_an_expression_that_doubles_a_value_holds_up_no_other_bundle(app):
    doubling = "[[1,1]].all(a, " + "[[a,a,a,a]].all(a, " * 20 + "a == a" + ")" * 21
    costly = o.config_map("costly", annotations={"reconciler.gitops/readiness": doubling})
    app.repo.commit(raw("costly", costly) | raw("plain", o.config_map("plain", key="git")))
    app.start()
    app.daemon.until_state("plain", "Ready")
    until(lambda: app.get("ConfigMap", "costly"))

    app.patch("ConfigMap", "plain", {"data": {"key": "edited"}})
    app.until_data("plain", {"key": "git"})
    assert app.daemon.targets("costly")[0]["state"] != "Ready"
