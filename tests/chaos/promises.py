"""What must hold whenever the faults have stopped for a while."""

from reconciler.api.annotations import BUNDLE_MARK, REPO_LABEL
from reconciler.ledger.entries import HOLD_REASONS
from tests.chaos.content import FIXTURES, KINDS
from tests.chaos.world import CLUSTERS
from tests.support import objects as o
from tests.support.wait import until

_SECONDS = 150  # A daemon that a second writer displaced during an outage waits for a minute.
# The holds that the faults may rightly cause. A stray would mean a lost tombstone.
_EXPECTED_HOLDS = (
    *(HOLD_REASONS[hold] for hold in ("many", "scope", "handed")),
    # A folder moved to the other GitRepo, and an object was removed before that one had applied it.
    "its folder is still in the repository",
)


class Promises:
    def __init__(self, world):
        self._world, self._server = world, world.server
        self._mark, self._uids = self._server.audit_mark(), {}
        self._passwords, self._rollbacks = None, 0
        self.approved = self.throttled = 0
        self._foreign = self._plant_foreign_objects()

    def check(self):
        """Raises AssertionError."""
        until(lambda: not self._differences(), _SECONDS, describe=self._describe)
        live = self._live()
        self._check_requests()
        self._check_identities(live)
        passwords = [live[cluster, "Secret", "db"]["data"] for cluster in CLUSTERS]
        assert self._passwords in (None, passwords), "a generated password has changed"
        self._passwords = passwords
        for key, planted in self._foreign.items():
            assert live.get(key) == planted, f"the foreign object {key} has changed"
        assert "internal error" not in self._world.daemon.log, "the daemon logged an internal error"
        self._world.content.left.clear()
        self._world.deleted_by_hand.clear()
        self._world.old_branch_is_free = True

    def _plant_foreign_objects(self):
        """Among them a copy of our marks, as controllers make, and another repository's object."""
        label = self._world.daemon.status()["repos"][0]["id"]
        for cluster in CLUSTERS:
            self._server.create(o.secret("foreign", cluster, key="value"))
            for name, repo in (("foreign-copy", label), ("foreign-neighbour", "other")):
                marks = {"labels": {REPO_LABEL: repo}, "annotations": {BUNDLE_MARK: "shop-app-0"}}
                manager = "controller" if repo == label else f"reconciler/{repo}"
                self._server.apply(o.config_map(name, cluster, key="value", **marks), manager)
        return {key: obj for key, obj in self._live().items() if key[2].startswith("foreign")}

    def _live(self):
        return {
            (cluster, kind, obj["metadata"]["name"]): obj
            for cluster in CLUSTERS
            for kind in KINDS
            for obj in self._server.list(kind, cluster, selector="!reconciler.gitops/ledger")
        }

    def _differences(self):
        content, targets = self._world.content, self._world.daemon.targets()
        self._approve([held for target in targets for held in target["held"]])
        if behind := [t for t in targets if t["commit"] != self._world.content.head]:
            return [f"{t['bundle']} on {t['cluster']} is at {t['commit']}: {t['message']}" for t in behind]
        live = {key: obj for key, obj in self._live().items() if key not in self._foreign}
        wanted = {(cluster, *key): content.manifest(key) for cluster in CLUSTERS for key in content.objects}
        wanted |= {(cluster, *key): {} for cluster in CLUSTERS for key in FIXTURES}
        return [
            *(f"{key} is orphaned" for key in live.keys() - wanted.keys()),
            *(f"{key} is missing" for key in wanted.keys() - live.keys()),
            *(f"{key} differs" for key in wanted.keys() & live.keys() if not _holds(live[key], wanted[key])),
            *(f"{t['bundle']} is {t['state']}" for t in targets if t["state"] not in ("Ready", "NotReady")),
        ]

    def _approve(self, held):
        if ids := [each["id"] for each in held if _is_safe_to_approve(each["message"])]:
            self._world.approve(ids)
            self.approved += len(ids)

    def _check_identities(self, live):
        uids = {key: obj["metadata"]["uid"] for key, obj in live.items()}
        for key, uid in self._uids.items():
            if key[1:] not in self._world.content.left and key not in self._world.deleted_by_hand:
                assert uids.get(key) == uid, f"{key} stayed in Git, and was recreated"
        self._uids = uids

    def _check_requests(self):
        """The audit log also shows what was created and wrongly deleted between two checks."""
        mark, self._mark = self._mark, self._server.audit_mark()
        content = self._world.content
        stayed = {name for _, name in (content.objects.keys() - content.left) | FIXTURES}
        if self._world.rollbacks > self._rollbacks:  # A rollback deletes what its own release has created.
            stayed &= {name for _, _, name in self._uids}
        self._rollbacks = self._world.rollbacks
        for request in self._server.requests(mark):
            name = request.name or ""
            self.throttled += request.code == 429
            assert not (request.is_write and name.startswith("foreign")), (
                f"{request} touched a foreign object"
            )
            if request.verb == "delete":
                assert name not in stayed, f"{request} deleted an object that stayed in Git"

    def _describe(self):
        status = self._world.daemon.status()
        troubled = [target for target in status["targets"] if target["message"]]
        return self._differences()[:10], status["repos"], status["clusters"], troubled[:5]


def _is_safe_to_approve(message):
    """No operator would approve a removal which warns that the object may only have moved."""
    return message.startswith(_EXPECTED_HOLDS) and "may have moved" not in message


def _holds(live, wanted):
    if isinstance(wanted, dict):
        return all(key in live and _holds(live[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(live) == len(wanted) and all(map(_holds, live, wanted))
    return live == wanted
