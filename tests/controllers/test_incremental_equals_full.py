"""Controllers visit only what has changed. Over any history, they must end where a full pass does."""

import tempfile
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.data import digest
from reconciler.formats.fleet.scan import FleetScanner
from reconciler.ledger.advance import advance
from reconciler.releases.revision import revise
from reconciler.releases.staging import desired_state
from tests.support import objects as o
from tests.support.virtual_time import run
from tests.support.world import world

CLUSTERS = {"a": {"env": "dev"}, "b": {"env": "prod"}, "c": {"env": "prod"}}
FOLDERS = st.sampled_from(["web", "db", "team/api"])
OBJECTS = st.lists(
    st.builds(o.config_map, st.sampled_from("wxyz"), v=st.sampled_from("12")),
    max_size=3,
    unique_by=lambda obj: obj["metadata"]["name"],
)
OPTIONS = st.sampled_from(
    [
        "{}",
        "labels: {tier: front}",
        "defaultNamespace: shop",
        "keepResources: true",
        "propagateDeps: true",
        "overrideTargets: [{clusterName: a}]",
        "overrideTargets: [{clusterSelector: {matchLabels: {env: prod}}}]",
        "targetCustomizations: [{clusterName: b, yaml: {overlays: [b]}}]",
        "targetCustomizations: [{clusterName: c, doNotDeploy: true}]",
        "name: pinned",
        "nonsense: [",
    ]
)
EDITS = st.one_of(
    st.tuples(st.just("objects.yaml"), FOLDERS, OBJECTS | st.just("kind: [")),
    st.tuples(st.just("overlays/b/objects.yaml"), FOLDERS, OBJECTS),
    st.tuples(st.just("fleet.yaml"), FOLDERS, OPTIONS),
    st.tuples(st.just("README.md"), FOLDERS | st.just("docs"), st.sampled_from("12")),
    st.tuples(st.just("delete"), FOLDERS, st.none()),
    st.tuples(st.just("move"), FOLDERS, FOLDERS),
)
FIRST = {
    "web/fleet.yaml": "{}",
    "web/objects.yaml": o.config_map("w"),
    "db/fleet.yaml": "{}",
    "db/objects.yaml": o.config_map("x"),
}


def files_for(edit, present):
    what, folder, value = edit
    if what == "delete":
        return {folder: None}
    if what == "move":
        moved = {
            value + p.removeprefix(folder): data.decode()
            for p, data in present.items()
            if p.startswith(f"{folder}/")
        }
        return {folder: None, value: None} | moved
    return {f"{folder}/{what}": value}


def essence(ledger):
    """Leaves out what says when something was recorded, and from which of several equivalent folders."""
    entries = {
        name: (
            entry.release and entry.release.id,
            entry.labels,
            entry.clusters,
            entry.serial,
            entry.provenance,
            {
                key: (each.hold, each.detail, each.keep, each.weighed)
                for key, each in entry.tombstones.items()
            },
        )
        for name, entry in ledger.entries.items()
    }
    unknown = {name: (each.reason, each.message) for name, each in ledger.offer.unknown.items()}
    return entries, unknown, ledger.size


async def full_pass(at, ledger, cluster):
    """Keeps nothing from any earlier commit but the ledger."""
    config = at.repo.config
    scan = await FleetScanner(config.access).scan(at.git.snapshot)
    revision = revise(None, at.git.snapshot, scan, config.access, config.workspace)
    resolver = at.stores.clusters["default", cluster].resolver
    desired = await desired_state(revision, ledger, resolver, digest(revision.scope, cluster))
    return advance(replace(ledger, offer=None), desired)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(EDITS, min_size=1, max_size=2), min_size=4, max_size=10))
def test_incremental_work_equals_a_full_pass(commits):
    async def story(state_dir):
        async with world(state_dir, CLUSTERS, FIRST) as at:
            expected = {name: at.sync(name).ledger for name in CLUSTERS}
            for edits in commits:
                for edit in edits:
                    at.git.commit(files_for(edit, at.git.files))
                commit = await at.commit({})
                for name in CLUSTERS:
                    expected[name] = await full_pass(at, expected[name], name)
                    assert essence(at.sync(name).ledger) == essence(expected[name])
                    assert at.sync(name).commit == commit

    with tempfile.TemporaryDirectory() as folder:
        run(story(Path(folder)))
