"""The daemon, with the waits that tests need."""

from reconciler.sandbox import daemon
from tests.support.wait import until


class Daemon(daemon.Daemon):
    def targets(self, bundle_suffix="", cluster=None):
        return [
            target
            for target in self.status()["targets"]
            if target["bundle"].endswith(bundle_suffix) and cluster in (None, target["cluster"])
        ]

    def until_state(self, bundle_suffix, state, commit=None, cluster=None, timeout=30):
        """Waits until all matching targets, and at least one, are in `state`. Returns the first."""
        __tracebackhide__ = True

        def reached():
            targets = self.targets(bundle_suffix, cluster)
            return all(t["state"] == state and commit in (None, t["commit"]) for t in targets) and targets

        return until(reached, timeout, describe=self.status)[0]
