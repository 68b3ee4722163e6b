"""A bug's traceback says where it happened, and quotes none of the data."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, logging, sys, threading
from reconciler.runtime import logs

def bug(password):
    try:
        int(password)
    except ValueError as error:
        raise ExceptionGroup(password, [KeyError(password)]) from error

async def in_a_callback():
    asyncio.get_running_loop().call_soon(bug, sys.argv[2])
    await asyncio.sleep(0)

logs.configure(sys.argv[1], "debug")
try:
    bug(sys.argv[2])
except Exception:
    logging.getLogger("reconciler.any").exception("internal error")
asyncio.run(in_a_callback())
thread = threading.Thread(target=bug, args=[sys.argv[2]])
thread.start()
thread.join()
bug(sys.argv[2])
"""


@pytest.mark.parametrize("style", ["text", "json"])
def test_logged_and_uncaught_exceptions_show_frames_and_types_only(style):
    done = subprocess.run([sys.executable, "-c", PROGRAM, style, "hunter2"], capture_output=True, text=True)

    assert done.returncode == 1
    assert [done.stderr.count(name) for name in ("ValueError (", "KeyError (", "line 7, in bug")] == [4, 4, 4]
    assert "hunter2" not in done.stderr
