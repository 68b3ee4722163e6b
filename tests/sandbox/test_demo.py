import re
import signal
import subprocess
import textwrap

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.sandbox.daemon import COMMAND
from reconciler.sandbox.demo import samples_folder
from tests.support.processes import alive, descendants
from tests.support.wait import until


@pytest.fixture
def interruptible():
    """A shell makes a background job, such as `make test &`, ignore Ctrl-C, and the demo would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.timeout(300)
def test_the_demo_tells_its_story_and_its_instructions_work(tools, environment, interruptible, tmp_path):
    output = tmp_path / "output"
    with output.open("w") as file:
        demo = subprocess.Popen([*COMMAND, "demo", "--stay"], env=environment(), stdout=file, stderr=file)
    try:
        until(lambda: "Ctrl-C" in output.read_text() or demo.poll() is not None, 240)
        story = output.read_text()
        assert "No containers run" in story
        assert re.search(r"dev +hello +debug +Dev shop +1\n", story), story
        assert re.search(r"prod +good morning +warning +The shop +3\n", story), story
        assert "web has 3 replicas again" in story
        assert "partition canary waits for dev" in story
        assert "dev is back on traefik/whoami:v1.11" in story
        assert "Nothing was applied to test or prod" in story

        script = textwrap.dedent(re.search(r"(?s)another terminal\n(.*?)\n==>", story)[1])
        commit, rest = script.split("sleep 2;")
        subprocess.run(["sh", "-ec", commit], env=environment(), check=True)
        looks = [script.splitlines()[0], rest.splitlines()[0]]
        until(lambda: "greeting: ahoy" in shell("\n".join(looks), environment()))

        started = descendants(demo.pid)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
        until(lambda: not any(map(alive, started)))
    finally:
        demo.kill()


def shell(script, env):
    return subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True).stdout


def test_the_samples_render_as_their_readme_says(tools, cli):
    done = cli("render", samples_folder(), "--path", "apps", "--label", "env=prod")
    assert done.returncode == 0
    rendered = [document.value for document in read_documents(done.stdout.encode(), "output")]
    replicas = {
        obj["metadata"]["name"]: obj["spec"]["replicas"] for obj in rendered if obj["kind"] == "Deployment"
    }
    assert replicas == {"shop": 2, "web": 3}
