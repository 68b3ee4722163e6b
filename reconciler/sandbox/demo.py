"""`reconciler demo`: the real daemon deploys the samples from Git to three real control planes."""

import contextlib
import os
import shlex
import shutil
import subprocess
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from dulwich.repo import Repo

from reconciler.api.data import Object
from reconciler.runtime.programs import cache_dir, install_control_plane, install_renderers, tools_prefix
from reconciler.sandbox.client import Client
from reconciler.sandbox.daemon import COMMAND, Daemon, isolated_environment
from reconciler.sandbox.processes import SandboxError, scratch_folder
from reconciler.sandbox.server import Server, control_plane, etcd, write_kubeconfig

_CLUSTERS = ("dev", "test", "prod")
_NAMESPACE = "samples"
_SAMPLE_URL = "https://git.example.org/samples.git"
_SETTINGS = "apps/settings/configmap.yaml"
_SHOP_VALUES = "apps/shop/values.yaml"
_ROW = "{:<9}{:<15}{:<11}{:<12}{}"
_BY_HAND = """\
export KUBECONFIG={kubeconfig} PATH={programs}:"$PATH"
cd {repository}

# A commit reaches every cluster.
sed -i.old 's/greeting: .*/greeting: ahoy/' {settings}
git -c user.name=me -c user.email=me@example.com commit -am 'Change the greeting'
sleep 2; kubectl --context prod -n {namespace} get configmap settings -o yaml

# A manual edit is undone.
kubectl --context prod -n {namespace} delete service web
sleep 1; kubectl --context prod -n {namespace} get service web

{status}"""
_BROKEN_TAG = "broken"  # A Pod with such an image never starts.
_POD_POLL_SECONDS = 0.5
_AUTHOR = b"reconciler sandbox <sandbox@example.com>"


def run_demo(*, stay: bool) -> int:
    _heading(f"Getting Kubernetes, helm and kustomize (downloaded once, into {cache_dir()})")
    install_renderers()
    install_control_plane()
    with contextlib.ExitStack() as stack:
        _heading(f"Starting three clusters: {', '.join(_CLUSTERS)}")
        _say("Each has a real API server and controller manager, but no nodes.")
        _say("No containers run: a stand-in marks each Pod ready.")
        tour = _Tour(stack, _start_clusters(stack))
        tour.deploy()
        tour.commit()
        tour.drift()
        tour.broken_commit()
        tour.explain(stay)
        if stay:
            with contextlib.suppress(KeyboardInterrupt):
                tour.stay()
    _heading("Everything is stopped and removed")
    return 0


def samples_folder() -> Path:
    """Finds the samples, which are beside this file in a wheel, and at the top of a checkout."""
    here = Path(__file__).parent
    return here / "samples" if (here / "samples").is_dir() else here.parent.parent / "samples"


def _start_clusters(stack: contextlib.ExitStack) -> list[Server]:
    url = stack.enter_context(etcd())
    planes = [control_plane(name, etcd_url=url, controllers=True) for name in _CLUSTERS]
    with ThreadPoolExecutor() as pool:
        clusters = list(pool.map(stack.enter_context, planes))
    stack.enter_context(ready_pods(clusters))
    return clusters


class _Tour:
    """Owns the demo's repository and daemon. Each public method is one step of the demo."""

    def __init__(self, stack: contextlib.ExitStack, clusters: list[Server]) -> None:
        self._clusters = clusters
        folder = stack.enter_context(scratch_folder())
        self._repo = Repository(shutil.copytree(samples_folder(), folder / "samples"))
        self._kubeconfig = write_kubeconfig(folder / "kubeconfig", clusters)
        config = folder / "config.yaml"
        config.write_text((samples_folder() / config.name).read_text().replace(_SAMPLE_URL, self._repo.url))
        self._env = isolated_environment(os.environ, folder, self._kubeconfig, cache_dir())
        self._env["PATH"] = os.pathsep.join([str(tools_prefix() / "bin"), *os.get_exec_path()])
        self._daemon = Daemon(["--config", config, "--interval", "1s"], self._env, folder / "daemon.log")
        stack.callback(self._daemon.kill)
        self._status = [*COMMAND, "status", "--state-dir", str(self._daemon.state_dir)]

    def deploy(self) -> None:
        _heading(f"Deploying {self._repo.url}")
        self._until(self._all_ready, "every bundle to be ready")
        self._show_status()
        _say("One repository, and different values in each cluster:")
        self._show_values()

    def commit(self) -> None:
        _heading("Committing a change")
        commit = self._repo.edit(_SETTINGS, "greeting: hello", "greeting: good morning")
        _say(f"{commit[:7]} changes the greeting in {_SETTINGS}.")
        seconds = self._until(self._all_ready, "the commit to land")
        _say(f"It was on every cluster after {seconds:.1f} s, with Git polled once a second:")
        self._show_values()

    def drift(self) -> None:
        _heading("Editing a cluster by hand")
        prod = self._clusters[-1]
        wanted = _replicas(prod)
        arguments = ["--context", prod.name, "-n", _NAMESPACE, "scale", "deployment", "web", "--replicas=0"]
        _say(f"$ kubectl {shlex.join(arguments)}\n{prod.kubectl(*arguments)}")
        seconds = self._until(lambda: _replicas(prod) == wanted, "the edit to be repaired")
        _say(f"It was repaired within {seconds:.2f} s: web has {wanted} replicas again, as Git says.")

    def broken_commit(self) -> None:
        _heading("Committing a mistake")
        canary, *others = self._clusters
        good = _shop_image(canary)
        generations = {cluster.name: _shop_generation(cluster) for cluster in others}
        bad = f"{good.partition(':')[0]}:{_BROKEN_TAG}"
        commit = self._repo.edit(_SHOP_VALUES, good, bad)
        _say(f"{commit[:7]} sets the shop's image to {bad}, whose Pods never become ready.")
        self._until(lambda: "waits for" in self._shop_message(others[-1]), "the rollout to stop")
        self._until(lambda: _shop_image(canary) == bad, "the canary to take it")
        self._show_status("samples-apps-shop")
        seconds = self._until(lambda: _shop_image(canary) == good, "the rollback")
        _say(f"{seconds:.0f} s later it missed its progress deadline, and {canary.name} is back on {good}.")
        for cluster in others:
            if _shop_generation(cluster) != generations[cluster.name]:
                raise SandboxError(f"the broken commit reached {cluster.name}")
        _say(f"Nothing was applied to {' or '.join(generations)}. Reverting the commit.")
        self._repo.edit(_SHOP_VALUES, bad, good)
        self._until(self._all_ready, "the revert to land")

    def explain(self, stay: bool) -> None:
        _heading("The daemon's web page" + ("" if stay else ", which lasts only with `--stay`"))
        _say(f"{self._daemon.url}/#token={self._daemon.token}")
        later = "after starting `reconciler demo --stay`, which prints fresh paths"
        _heading(f"Try a commit and an edit yourself, {'in another terminal' if stay else later}")
        commands = _BY_HAND.format(
            kubeconfig=shlex.quote(str(self._kubeconfig)),
            programs=shlex.quote(str(tools_prefix() / "bin")),
            repository=shlex.quote(str(self._repo.folder)),
            settings=_SETTINGS,
            namespace=_NAMESPACE,
            status=shlex.join(self._status),
        )
        _say(commands)

    def stay(self) -> None:
        """Shows the daemon's log as it grows."""
        shown = len(self._daemon.log)
        _heading("The daemon is running. Press Ctrl-C to stop and remove everything")
        while self._daemon.process.running:
            time.sleep(0.5)
            if news := self._daemon.log[shown:]:
                _say(news)
                shown += len(news)
        raise SandboxError("the daemon has ended")

    def _until(self, condition: Callable[[], bool], what: str) -> float:
        started = time.monotonic()
        self._daemon.process.until(condition, what)
        return time.monotonic() - started

    def _all_ready(self) -> bool:
        bundles = len(list(self._repo.folder.rglob("fleet.yaml")))
        states = [(target["state"], target["commit"]) for target in self._daemon.status()["targets"]]
        return states == [("Ready", self._repo.head)] * bundles * len(self._clusters)

    def _shop_message(self, cluster: Server) -> str:
        targets = self._daemon.status()["targets"]
        return "".join(
            t["message"] for t in targets if t["cluster"] == cluster.name and t["bundle"].endswith("shop")
        )

    def _show_status(self, *arguments: str) -> None:
        status = subprocess.run([*self._status, *arguments], env=self._env, capture_output=True, text=True)
        if status.returncode:
            raise SandboxError(f"`reconciler status` failed: {status.stderr}")
        _say(f"$ {' '.join(['reconciler status', *arguments])}\n{status.stdout}")

    def _show_values(self) -> None:
        _say(_ROW.format("CLUSTER", "GREETING", "LOG LEVEL", "SHOP TITLE", "WEB REPLICAS"))
        for cluster in self._clusters:
            settings = _live(cluster, "ConfigMap", "settings")["data"]
            (shop,) = _live(cluster, "Deployment", "shop")["spec"]["template"]["spec"]["containers"]
            values = (settings["greeting"], settings["logLevel"], shop["env"][0]["value"], _replicas(cluster))
            _say(_ROW.format(cluster.name, *values))


def _live(cluster: Server, kind: str, name: str) -> Object:
    return dict(cluster.request("GET", cluster.path(kind, name, _NAMESPACE)))


def _shop_image(cluster: Server) -> str:
    return str(_live(cluster, "Deployment", "shop")["spec"]["template"]["spec"]["containers"][0]["image"])


def _shop_generation(cluster: Server) -> int:
    return int(_live(cluster, "Deployment", "shop")["metadata"]["generation"])


def _replicas(cluster: Server) -> int:
    return int(_live(cluster, "Deployment", "web")["spec"]["replicas"])


def _heading(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def _say(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "    "), flush=True)


@contextlib.contextmanager
def ready_pods(clusters: Sequence[Client]) -> Iterator[None]:
    """Stands in for nodes by marking Pods as running and ready. No container runs."""
    finished = threading.Event()

    def run() -> None:
        while not finished.wait(_POD_POLL_SECONDS):
            for cluster in clusters:
                with contextlib.suppress(SandboxError):  # A Pod has just gone, or the server is stopped.
                    _mark_ready(cluster)

    thread = threading.Thread(target=run, name="ready-pods")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _mark_ready(cluster: Client) -> None:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions = [
        {"type": name, "status": "True", "lastTransitionTime": now}
        for name in ("Initialized", "ContainersReady", "Ready")
    ]
    patch = {"status": {"phase": "Running", "conditions": conditions}}
    for pod in cluster.list("Pod"):
        broken = any(
            container["image"].endswith(f":{_BROKEN_TAG}") for container in pod["spec"]["containers"]
        )
        if pod["status"]["phase"] == "Pending" and not broken:
            name = pod["metadata"]["name"]
            namespace = pod["metadata"]["namespace"]
            cluster.patch("Pod", name, namespace, patch, subresource="status")


class Repository:
    """A local Git repository that needs no git program. `head` is the last commit made through it."""

    def __init__(self, folder: Path) -> None:
        """Makes a repository of a folder, and commits the files that it holds."""
        self.folder = folder
        self.url = folder.as_uri()
        files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        with Repo.init(folder, default_branch=b"main") as repo:
            config = repo.get_config()
            config.set("gc", "auto", "0")  # dulwich would repack a large repository after every commit.
            config.write_to_path()
        self.commit("Add the first files", *files)

    def commit(self, message: str, *paths: str) -> str:
        with Repo(self.folder) as repo:
            tree = repo.get_worktree()
            tree.stage(paths)
            made = tree.commit(message.encode(), _AUTHOR, _AUTHOR, sign=False, no_verify=True)
        self.head = made.decode()
        return self.head

    def edit(self, path: str, old: str, new: str) -> str:
        """Replaces text in one file, and returns the commit that does so."""
        file = self.folder / path
        file.write_text(file.read_text().replace(old, new))
        return self.commit(f"Change {path}", path)
