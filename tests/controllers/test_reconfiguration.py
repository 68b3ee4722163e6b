"""Edits of the configuration that cross other work. No cluster is contacted, and nothing is applied."""

import asyncio
import contextlib

import pytest

from reconciler.config.current import Role
from reconciler.config.inputs import Inputs
from reconciler.controllers.bundle import BundleController
from reconciler.controllers.cluster import ClusterController
from reconciler.controllers.fleet import LocalFleet
from reconciler.controllers.ledger import LedgerController
from reconciler.controllers.manager import always, reading_git, running
from reconciler.controllers.release import ReleaseController
from reconciler.controllers.rollout import RolloutController
from reconciler.ledger.journal import Journal
from reconciler.prune.moves import PendingMoves
from reconciler.runtime.signals import Signal
from reconciler.runtime.tasks import Activity
from reconciler.runtime.workqueue import Controller
from reconciler.state.clusters import ManagedCluster
from tests.support import objects as o
from tests.support.bundles import raw
from tests.support.documents import document
from tests.support.virtual_time import in_virtual_time
from tests.support.world import READY, MemoryLedger, MemorySource


def repo(name, **spec):
    return document("GitRepo", name, repo="file:///shop", targets=[{"clusterSelector": {}}], **spec)


def cluster(name, labels=None, **spec):
    return document("Cluster", name, labels=labels or {}, context=name, **spec)


def source(files):
    git = MemorySource()
    git.commit(files)
    return git


def controllers(stores):
    staging = [ClusterController(stores, always), LocalFleet(stores), BundleController(stores, always)]
    gating = [ReleaseController(stores), RolloutController(stores), LedgerController(stores, always)]
    return [*reading_git(stores), *staging, *gating]


class Daemon:
    def __init__(self, stores, config):
        self.stores = stores
        self.config = config

    async def edit(self, *documents):
        self.config.commit({"config.yaml": list(documents)})
        self.stores.reload_requested.emit()
        await asyncio.sleep(0.5)

    def sync(self, repo, cluster):
        syncs = self.stores.clusters["default", cluster].syncs.values()
        return next(sync for sync in syncs if sync.identity.name == repo)


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    async def read_ledgers(self, identities, activity):
        return {identity: Journal(MemoryLedger(), activity) for identity in identities}

    monkeypatch.setattr(ManagedCluster, "read_ledgers", read_ledgers)
    monkeypatch.setattr(ClusterController, "_resolver", lambda self, doc, _: self._stores.resolver(doc))

    @contextlib.asynccontextmanager
    async def start(open_repo, *documents):
        config = source({"config.yaml": list(documents)})

        def opener(repo, *_):
            return config if repo.spec.repo.endswith("config") else open_repo(repo)

        inputs = Inputs(state_dir=tmp_path, config="file:///config", opener=opener)
        async with running(inputs, Role(), controllers) as (stores, _):
            await stores.activity.until_idle()
            yield Daemon(stores, config)
            assert not stores.activity.crashes

    return start


@in_virtual_time
async def test_a_removal_waits_for_a_sibling_that_is_slow_to_fetch_the_new_pin(daemon):
    x, y, moving = map(o.config_map, ("x", "y", "moving"))
    old = source(raw("x", x, moving) | raw("y", y))
    new = source(raw("x", x) | raw("y", y, moving))
    slow = MemorySource()
    slow.poll = asyncio.Event().wait

    def pinned(revision):
        return repo("one", paths=["x"], revision=revision), repo("two", paths=["y"], revision=revision)

    def open_repo(repo):
        return old if repo.spec.revision == "v1" else {"one": new, "two": slow}[repo.name]

    async with daemon(open_repo, cluster("a"), *pinned("v1")) as at:
        await at.edit(cluster("a"), *pinned("v2"))
        sync = at.sync("one", "a")
        assert [key.name for key in sync.records.tombstones] == ["moving"]
        assert "repository two" in PendingMoves(at.stores.clusters[sync.cluster], sync).delay


@in_virtual_time
async def test_a_write_that_is_in_flight_when_its_gitrepo_goes_disturbs_nothing(daemon):
    git = source(raw("x", o.config_map("x")) | raw("y", o.config_map("y")))
    async with daemon(lambda _: git, cluster("a"), repo("one"), repo("two", paths=["x"])) as at:
        sync = at.sync("one", "a")
        removed = at.stores.repos[sync.label]
        sync.journal.store.open.clear()
        git.commit({"y": None})
        at.stores.poll_requested.emit(removed)
        await asyncio.sleep(1)

        await at.edit(cluster("a"), repo("two", paths=["x"]))
        sync.journal.store.open.set()
        at.stores.troubles_changed.emit(removed)  # As an advisor that fails late would.
        await asyncio.sleep(60)

        assert [each.identity.name for each in at.stores.all_syncs()] == ["two"]


@in_virtual_time
async def test_a_canary_that_is_rendered_again_for_an_edit_does_not_count_as_done(daemon, renders):
    partitions = [{"name": name, "clusterName": name} for name in ("a", "b")]
    git = source(raw("web", o.config_map("web"), rolloutStrategy={"partitions": partitions}))

    def documents(value):
        return repo("shop"), *(cluster(name, templateValues={"v": value}) for name in ("a", "b"))

    async with daemon(lambda _: git, *documents("1")) as at:
        canary = at.sync("shop", "a")
        canary.set_status("shop-web", READY)
        assert canary.target("shop-web").current
        renders.hold("web", "a")

        await at.edit(*documents("2"))

        assert not canary.target("shop-web").current


def test_a_bug_in_one_handler_does_not_keep_the_next_from_hearing():
    signal = Signal()
    activity = Activity()
    heard = []
    Controller(activity).watch(signal, lambda value: 1 / value)
    Controller(activity).watch(signal, heard.append)
    signal.emit(0)
    assert heard == [0] and activity.crashes == {"Controller"}
