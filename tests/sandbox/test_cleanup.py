import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import alive, descendants
from tests.support.wait import until

OWNER = """
import sys
from reconciler.sandbox.server import control_plane
with control_plane(controllers=True) as server:
    print(server.folder, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_is_left_behind(tools, environment, tmp_path, killed):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    env = environment({"TMPDIR": temporary})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], env=env, **pipes) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert (folder.parent, folder.stat().st_mode & 0o777) == (temporary, 0o700)
        started = descendants(owner.pid)
        assert len(started) >= 3
        if killed:
            owner.kill()

    until(lambda: not any(map(alive, started)))
    assert list(temporary.iterdir()) == list(Path(env["HOME"]).iterdir()) == []
