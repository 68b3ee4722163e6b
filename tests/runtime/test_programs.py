import sys
import time

import pytest
import uvloop

from reconciler.api import limits
from reconciler.runtime import programs
from reconciler.runtime.programs import ProgramError
from tests.support.processes import alive
from tests.support.wait import until


@pytest.fixture
def shell(tmp_path):
    return lambda script, **options: uvloop.run(programs.run("sh", ["-c", script], cwd=tmp_path, **options))


def test_input_output_and_status_pass_through(shell):
    data = b"x" * 4 * limits.MIB  # More than a pipe holds, so that feeding and draining must overlap.
    assert shell("cat; echo oh >&2; exit 3", stdin=data) == programs.Finished(3, data, b"oh\n")


def test_a_program_need_not_read_its_input(shell):
    assert shell("true", stdin=b"x" * 4 * limits.MIB).status == 0


def test_a_program_sees_nothing_of_our_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_TOKEN", "hunter2")
    output = uvloop.run(programs.run("env", [], cwd=tmp_path, env={"GIVEN": "1"})).stdout.decode()
    seen = dict(line.split("=", 1) for line in output.splitlines())
    assert (seen.keys(), seen["HOME"]) == ({"PATH", "HOME", "GIVEN"}, str(tmp_path))


@pytest.mark.parametrize("ending", ["wait", "exit"])
def test_the_deadline_ends_a_program_and_its_children(shell, tmp_path, ending):
    started = time.monotonic()
    with pytest.raises(ProgramError, match=r"sh was stopped after 0\.5 seconds"):
        shell(f"sleep 20 & echo $! > child; {ending}", seconds=0.5)
    assert time.monotonic() - started < 10
    until(lambda: not alive(int((tmp_path / "child").read_text())), timeout=5)


@pytest.mark.parametrize("script", ["yes", "yes >&2"])
def test_endless_output_is_cut_off(shell, monkeypatch, script):
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 2 * limits.MIB)
    with pytest.raises(ProgramError, match="wrote more than 2 MiB"):
        shell(script)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_a_program_that_takes_too_much_memory_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RENDER_MEMORY_BYTES", 64 * limits.MIB)
    hog = "import time; held = b'x' * 2**27; time.sleep(20)"
    with pytest.raises(ProgramError, match="used over 64 MiB"):
        uvloop.run(programs.run(sys.executable, ["-c", hog], cwd=tmp_path))


def test_a_missing_program_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("RECONCILER_CACHE_DIR", str(tmp_path))
    with pytest.raises(ProgramError, match=r"helm is needed .* `reconciler tools install`"):
        programs.find("helm")
    with pytest.raises(ProgramError, match=r"ssh is needed .* put it on PATH$"):
        programs.find("ssh")


def test_installed_programs_are_found_without_being_on_path(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert programs.find("helm") == str(tools / "helm")


def test_standard_streams_can_be_opened_by_name_and_a_large_input_need_not_be_read(tmp_path):
    copying = programs.run("sh", ["-c", "cat /dev/stdin >/dev/stdout"], cwd=tmp_path, stdin=b"x" * 1_000_000)
    assert len(uvloop.run(copying).stdout) == 1_000_000
    assert uvloop.run(programs.run("true", [], cwd=tmp_path, stdin=b"x" * 1_000_000)).status == 0
