"""One repository deployed to one namespace of the shared server, which is all that many scenarios need."""

from reconciler.api.data import dig
from tests.support.wait import until

OURS = "reconciler.gitops/"


class App:
    def __init__(self, cli, daemon, repo, server, namespace):
        self._cli, self._daemon = cli, daemon
        self.repo, self.server, self.namespace = repo, server, namespace
        self.source = (repo.url, "--namespace", namespace)

    def unconfine(self):
        """For cluster-scoped objects. Others must then name their namespace."""
        self.source = (self.repo.url, "--name", self.namespace)

    def commit(self, *objects, options=None):
        return self.repo.commit({"app.yaml": list(objects)} | ({"fleet.yaml": options} if options else {}))

    def cli(self, command, *arguments, status=0):
        """Returns all that it printed."""
        __tracebackhide__ = True
        done = self._cli(command, *self.source, *arguments)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def sync(self, *objects, status=0):
        self.commit(*objects)
        return self.cli("sync", status=status)

    def run(self, *arguments, state="Ready", **options):
        self.start(*arguments, **options)
        return self.until(state)

    def start(self, *arguments, **options):
        self.daemon = self._daemon(*self.source, *arguments, **options)
        return self.daemon

    def until(self, state):
        return self.daemon.until_state("", state, self.repo.head)

    def deploy(self, *objects, state="Ready"):
        self.commit(*objects)
        return self.until(state)

    def get(self, kind, name, *path):
        return dig(self.server.get(kind, name, self.namespace), *path)

    def uid(self, kind, name):
        return self.get(kind, name, "metadata", "uid")

    def patch(self, kind, name, patch, **options):
        return self.server.patch(kind, name, self.namespace, patch, **options)

    def delete(self, kind, name):
        self.server.delete(kind, name, self.namespace)

    def kubectl(self, *arguments, input=None):
        return self.server.kubectl("--namespace", self.namespace, *arguments, input=input)

    def until_data(self, name, expected, kind="ConfigMap"):
        __tracebackhide__ = True
        until(lambda: self.get(kind, name, "data") == expected, describe=lambda: self.get(kind, name))

    def after_full_checks(self, count=2):
        """What the daemon asked during that many more scheduled checks, each of which lists the ledgers."""
        mark = self.server.audit_mark()

        def checks():
            lists = [r for r in self.server.requests(mark) if r.verb == "list" and r.resource == "secrets"]
            return sum("gitops%2Frepo&" not in request.uri for request in lists)

        until(lambda: checks() > count)
        return self.server.requests(mark)

    def assert_quiet(self, tmp_path):
        """With the state directory lost, so that the server is asked about every object."""
        mark = self.server.audit_mark()
        self.cli("diff", "--state-dir", tmp_path / f"diff-{mark}")
        self.cli("sync", "--state-dir", tmp_path / f"sync-{mark}")
        assert self.server.writes(mark) == []


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    return pod_spec(workload)["containers"][0]
