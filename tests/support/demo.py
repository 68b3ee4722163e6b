"""Runs the demo as a new user would, and checks its story."""

import re
import signal
import subprocess
import textwrap

from reconciler.sandbox.daemon import COMMAND
from tests.support.processes import alive, descendants
from tests.support.wait import until


def follow_the_demo(env, output):
    """Follows the demo's instructions and stops it. Returns its story, and what the instructions printed."""
    # A shell makes a background job, such as `make test &`, ignore Ctrl-C, and the demo would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with output.open("w") as file:
        demo = subprocess.Popen([*COMMAND, "demo", "--stay"], env=env, stdout=file, stderr=file)
    signal.signal(signal.SIGINT, before)
    try:
        until(lambda: "Ctrl-C" in output.read_text() or demo.poll() is not None, 240)
        story = output.read_text()
        assert re.search(r"dev +hello +debug +Dev shop +1\n", story), story
        assert re.search(r"prod +good morning +warning +The shop +3\n", story), story
        assert "web has 3 replicas again" in story
        assert "partition canary waits for dev" in story
        assert "dev is back on traefik/whoami:v1.11" in story
        assert "Nothing was applied to test or prod" in story

        script = textwrap.dedent(re.search(r"(?s)another terminal\n(.*?)\n==>", story)[1])
        commit, rest = script.split("sleep 2;")
        shell(commit, env)
        exports = script.splitlines()[0]
        until(lambda: "greeting: ahoy" in shell(f"{exports}\n{rest.splitlines()[0]}", env))
        assert shell(f"{exports}\ncommand -v kubectl", env).startswith(env["RECONCILER_CACHE_DIR"])
        printed = shell(f"{exports}\n{rest}", env)

        started = descendants(demo.pid)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
        until(lambda: not any(map(alive, started)))
    finally:
        demo.kill()
    return story, printed


def shell(script, env):
    return subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True, check=True).stdout
