"""The daemon with two clusters and a remote, and the faults that can befall them."""

import contextlib
import os
import resource
import shutil
import subprocess

from reconciler.api.yaml_writer import write_documents
from reconciler.runtime.installer import cache_dir
from reconciler.sandbox.client import ApiError
from reconciler.sandbox.daemon import COMMAND, isolated_environment
from tests.chaos.content import REPOS, VERSION, Content
from tests.support import objects as o
from tests.support.aggregated import aggregated_api
from tests.support.bundles import document
from tests.support.daemon import Daemon
from tests.support.proxy import Proxy
from tests.support.repo import Repo
from tests.support.wait import until

CLUSTERS = ("east", "west")  # Each is confined to the namespace of its name.
_USER = "chaos"
_PACE = ("--interval", "100ms", "--resync", "20s")
_FLOW = "flowcontrol.apiserver.k8s.io/v1"
_RBAC = "rbac.authorization.k8s.io"


class World:
    def __init__(self, server, folder, random, stack):
        """`stack` gets what must be cleaned up."""
        self.server, self._folder, self._random = server, folder, random
        self.api = stack.enter_context(aggregated_api(server))
        self.content = Content(Repo(folder / "work"), random, self.api.api_version)
        self.rollbacks = 0
        self._repo_options, self._labels = {"branch": "main"}, {}
        self._second_writer = None
        self.old_branch_is_free = True  # No ledger has followed it since the last check.
        self.deleted_by_hand = set()
        self._remote = folder / "shop"
        self.restore_git()
        self._prepare_server()
        self.proxy = stack.enter_context(Proxy(server))
        user = server.certificate_user(_USER, "daemons")  # The administrator is never throttled.
        kubeconfig = server.write_kubeconfig(folder / "kubeconfig", url=self.proxy.url, user=user)
        self._disk = folder / "disk"
        self._disk.mkdir()
        # Where we may not mount a small disk, a limit on file size stands in for a full one.
        self._own_disk = _succeeds("mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", self._disk)
        if self._own_disk:
            stack.callback(_succeeds, "umount", "--lazy", self._disk)
        self._env = isolated_environment(os.environ, self._disk, kubeconfig, cache_dir())
        self.daemon = Daemon(["--config", self._write_config(), *_PACE], self._env, folder / "daemon.log")
        stack.callback(self.daemon.kill)
        stack.callback(self.stop_second_writer)

    def approve(self, ids):
        choices = [part for id in ids for part in ("--id", id)]
        subprocess.run([*COMMAND, "approve", "--yes", *choices], env=self._env, capture_output=True)

    def roll_back(self):
        """Rolls back a release that was just made, unless an outage keeps it from landing."""
        bundle = self.content.move_and_add()

        def has_landed():
            targets = [target for target in self.daemon.targets() if target["bundle"] == bundle]
            return [(t["commit"], t["state"] in ("Ready", "NotReady")) for t in targets] == [
                (self.content.head, True)
            ] * 2

        with contextlib.suppress(AssertionError):
            until(has_landed, 3)
            done = subprocess.run([*COMMAND, "rollback", bundle], env=self._env, capture_output=True)
            self.rollbacks += done.returncode == 0

    def edit_configuration(self):
        self._labels = {"edited": str(self._random.random())}
        if self._repo_options.pop("correctDrift", None) is None:
            self._repo_options["correctDrift"] = {"enabled": True, "force": True}
        self._write_config()

    def follow_old_branch(self):
        self._mark_old_branch()
        self._repo_options["branch"] = "old"
        self._write_config()

    def follow_main(self):
        self._repo_options["branch"] = "main"
        self._write_config()

    def start_second_writer(self):
        """A daemon that someone has forgotten, on an old branch."""
        if self._second_writer is None:
            self._mark_old_branch()
            config = self._write_config("second", branch="old")
            env = self._env | {"RECONCILER_STATE_DIR": str(self._folder / "second" / "state")}
            self._second_writer = Daemon(["--config", config, *_PACE], env, self._folder / "second.log")

    def stop_second_writer(self):
        if self._second_writer:
            self._second_writer.kill()
            self._second_writer = None

    def _mark_old_branch(self):
        """The branch is moved only while no ledger follows it, since that would be an edit."""
        if self.old_branch_is_free:
            self.content.mark_old_branch()
            self.old_branch_is_free = False

    def edit_by_hand(self):
        cluster, kind, name = self._some_object()
        with _if_present():
            self.server.patch(kind, name, cluster, {"metadata": {"annotations": {VERSION: "by hand"}}})

    def delete_by_hand(self):
        cluster, kind, name = self._some_object()
        self.deleted_by_hand.add((cluster, kind, name))
        with _if_present():
            self.server.delete(kind, name, cluster)

    def kill_daemon(self, meanwhile=lambda: None):
        self.daemon.kill()
        meanwhile()
        self.free_disk()  # Or it could not write down the address at which we find it.
        self.daemon.start()

    def delete_state(self):
        self._running_or_not(lambda: shutil.rmtree(self.daemon.state_dir, ignore_errors=True))

    def corrupt_state(self):
        noise = self._random.randbytes(64)

        def corrupt():
            files = sorted(path for path in self.daemon.state_dir.rglob("*") if path.is_file())
            for path in files[noise[0] % 3 :: 3]:
                with contextlib.suppress(FileNotFoundError):
                    data = path.read_bytes()
                    start = len(data) * noise[1] // 256
                    path.chmod(0o600)
                    path.write_bytes(data[:start] + (noise + data[start + 64 :] if noise[2] % 2 else b""))

        self._running_or_not(corrupt)

    def fill_disk(self):
        if self._own_disk:
            with contextlib.suppress(OSError), (self._disk / "ballast").open("ab", buffering=0) as ballast:
                while ballast.write(bytes(2**20)):
                    pass
        else:
            self._limit_files(0)

    def free_disk(self):
        (self._disk / "ballast").unlink(missing_ok=True)
        self._limit_files(resource.RLIM_INFINITY)

    def restart_server(self):
        self.server.stop()
        self.content.remove()
        self.server.start()

    def throttle(self):
        """The server's own priority and fairness then answers 429 to all but a few requests at a time."""
        subjects = [{"kind": "User", "user": {"name": _USER}}]
        everything = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
        spec = {
            "priorityLevelConfiguration": {"name": _USER},
            "matchingPrecedence": 2,
            "rules": [{"subjects": subjects, "resourceRules": [everything]}],
        }
        self.server.apply(o.manifest(_FLOW, "FlowSchema", _USER, spec=spec))

    def stop_throttling(self):
        with _if_present():
            self.server.delete("FlowSchema", _USER)

    def lose_git(self):
        self._remote.unlink(missing_ok=True)

    def restore_git(self):
        if not self._remote.exists():
            self._remote.symlink_to(self.content.repo.path)

    def _running_or_not(self, damage):
        if self._random.random() < 0.5:
            damage()
        else:
            self.kill_daemon(damage)

    def _limit_files(self, size):
        with contextlib.suppress(ProcessLookupError):  # The run notices a dead daemon.
            resource.prlimit(self.daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _some_object(self):
        return self._random.choice(CLUSTERS), *self._random.choice(sorted(self.content.objects))

    def _prepare_server(self):
        role = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": "cluster-admin"}
        subjects = [{"apiGroup": _RBAC, "kind": "User", "name": _USER}]
        self.server.create(
            o.manifest(f"{_RBAC}/v1", "ClusterRoleBinding", _USER, roleRef=role, subjects=subjects)
        )
        # Kubernetes 1.29 refuses a level without shares. One share gives it about three seats.
        oldest = self.server.request("GET", "/version")["minor"] == "29"
        seats = {
            "nominalConcurrencyShares": 1 if oldest else 0,
            "borrowingLimitPercent": 0,
            "limitResponse": {"type": "Reject"},
        }
        spec = {"type": "Limited", "limited": seats}
        self.server.create(o.manifest(_FLOW, "PriorityLevelConfiguration", _USER, spec=spec))
        for cluster in CLUSTERS:
            self.server.create(o.namespace(cluster))

    def _write_config(self, folder="config", **changes):
        common = (
            {"repo": self._remote.as_uri(), "targets": [{"clusterSelector": {}}]}
            | self._repo_options
            | changes
        )
        documents = [document("Cluster", name, self._labels, namespace=name) for name in CLUSTERS]
        documents += [document("GitRepo", name, paths=[name], **common) for name in REPOS]
        path = self._folder / folder / "config.yaml"
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(write_documents(documents))
        return draft.replace(path)


@contextlib.contextmanager
def _if_present():
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise


def _succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0
