"""Fixtures for real control planes, real repositories and the real command line."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import uuid

import pytest

from reconciler.runtime.installer import cache_dir, install_renderers
from reconciler.sandbox.daemon import COMMAND, isolated_environment
from reconciler.sandbox.programs import install_control_plane
from reconciler.sandbox.server import control_plane, etcd
from tests.support import objects
from tests.support.daemon import Daemon
from tests.support.repo import Repo
from tests.support.shop import Shop
from tests.support.sops import Sops

# A test that uses one of these, even through another fixture, is `slow`, and `make quick` leaves it out.
SLOW_FIXTURES = {
    "tools",  # Every control plane, and helm, kustomize, sops and kubectl.
    "environment",  # The command line and the daemon, as subprocesses.
    "started", "serve", "ask", "receiver", "prometheus",  # Servers for Git, charts, queries and notifications.
    "browser", "gpg", "shell",  # Other programs.
}  # fmt: skip


def pytest_itemcollected(item):
    if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    """CI has every program. It may lack only other projects' test files, and an earlier release's commit."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "shared" not in reason and "clone's history" not in reason:
            report.outcome, report.longrepr = "failed", f"CI may skip nothing: {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Takes away every way to the user's own clusters, for tests that run in this process too."""
    home = tmp_path_factory.mktemp("home")
    isolated = isolated_environment(os.environ, home, home / "no-kubeconfig", cache_dir())
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - isolated.keys():
            patch.delenv(name)
        for name, value in isolated.items():
            if os.environ.get(name) != value:
                patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def tools():
    """The folder of helm, kustomize and sops. They and kubectl are put first on PATH."""
    folder = install_renderers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(install_control_plane()), prepend=os.pathsep)
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield folder


@pytest.fixture(scope="session")
def etcd_url(tools):
    with etcd() as url:
        yield url


@pytest.fixture(scope="session")
def server(etcd_url):
    """A cluster that tests share. It has no controllers: nothing sets a status or clears a finalizer."""
    with control_plane(etcd_url=etcd_url, audit=True) as shared:
        yield shared


@pytest.fixture
def fresh_server(etcd_url):
    """Starts a cluster for this test alone. Takes the arguments of `control_plane`."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            options = {"etcd_url": etcd_url, "audit": True} | options
            return stack.enter_context(control_plane(*arguments, **options))

        yield start


@pytest.fixture
def namespace(server):
    """The name of a new namespace on `server`."""
    return server.create(objects.namespace(f"test-{uuid.uuid4().hex[:10]}"))["metadata"]["name"]


@pytest.fixture
def sops(tools, tmp_path):
    return Sops(tmp_path)


@pytest.fixture
def make_repo(tmp_path):
    return lambda name: Repo(tmp_path / "repos" / name)


@pytest.fixture
def repo(make_repo):
    return make_repo("repo")


@pytest.fixture
def environment(request, tmp_path):
    """For child processes: a private home and state, and `server` as the cluster if the test uses it."""
    home = tmp_path / "home"
    home.mkdir(exist_ok=True)
    kubeconfig = home / "no-kubeconfig"
    if "server" in request.fixturenames:
        kubeconfig = request.getfixturevalue("server").kubeconfig

    def build(changes=None):
        env = isolated_environment(os.environ, home, kubeconfig, cache_dir()) | (changes or {})
        return {name: str(value) for name, value in env.items() if value is not None}

    return build


@pytest.fixture
def state_dir(tmp_path):
    """The state directory that `cli` and `daemon` use by default."""
    return tmp_path / "home" / "state"


@pytest.fixture
def cli(environment, tmp_path):
    """Runs `reconciler` to its end. In `env`, None removes a variable."""

    def run(*arguments, env=None, input="", cwd=tmp_path, timeout=120):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=environment(env),
            cwd=cwd,
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        print(f"$ reconciler {' '.join(map(str, arguments))}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return done

    return run


@pytest.fixture
def helm(tools, environment, tmp_path):
    """Runs the real helm, against `server` if the test uses it."""

    def run(*arguments, values=None, check=True):
        if values is not None:
            (tmp_path / "values.json").write_text(json.dumps(values))
            arguments += ("--values", tmp_path / "values.json")
        done = subprocess.run([tools / "helm", *arguments], env=environment(), capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def daemon(environment, tmp_path):
    """Starts `reconciler run` with the given arguments. Pytest shows its log if the test fails."""
    started, numbers = [], itertools.count(1)

    def start(*arguments, state_dir=None, env=None):
        changes = ({"RECONCILER_STATE_DIR": state_dir} if state_dir else {}) | (env or {})
        log = tmp_path / f"daemon-{next(numbers)}.log"
        started.append(Daemon(["--interval", "200ms", *map(str, arguments)], environment(changes), log))
        return started[-1]

    yield start
    for running in started:
        running.kill()
        print(f"--- daemon log ---\n{running.log}")


@pytest.fixture
def shop(repo, state_dir):
    with asyncio.Runner() as runner:
        made = Shop(repo, state_dir, runner.run)
        yield made
        runner.run(made.renderer.close())
        runner.run(made.source.close())
