"""No input from a repository takes the daemon's time or memory without bound."""

import sys
from pathlib import Path

import pytest

from tests.support import objects as o
from tests.support.bundles import raw, until_message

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
