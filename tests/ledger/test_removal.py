"""Which objects get a tombstone, and which of those are held."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.release import Settings, make_release
from reconciler.api.tree import Lineage
from reconciler.ledger.advance import advance
from reconciler.ledger.entries import RENDERING, Desired, Entry, Ledger, Reason, Unknown
from tests.support import objects as o
from tests.support.removals import ALLOW, ORPHAN, config_maps

seeded = settings(derandomize=True, deadline=None, max_examples=100)
FAILING = Unknown(Reason.RENDER_FAILED, "it is broken")


def wish(bundles, *, commit="c", scope="main", counts=None, clusters=1, **options):
    """`bundles` maps names to objects or to an Unknown. `options` are every bundle's settings."""
    known = {name: each for name, each in bundles.items() if not isinstance(each, Unknown)}
    return Desired(
        commit=commit,
        scope=scope,
        wanted={
            n: Entry(release=make_release(each, Settings(**options)), clusters=clusters)
            for n, each in known.items()
        },
        unknown={name: bundles[name] for name in bundles.keys() - known.keys()},
        cluster_counts=dict.fromkeys(bundles, clusters) | (counts or {}),
    )


def after(*wishes):
    ledger = Ledger()
    for each in wishes:
        ledger = advance(ledger, each)
    return ledger


def tombstones(ledger):
    return {
        key.name: tombstone
        for entry in ledger.entries.values()
        for key, tombstone in entry.tombstones.items()
    }


def holds(ledger):
    return {name: tombstone.hold for name, tombstone in tombstones(ledger).items()}


def declared(ledger):
    return {m.key.name for entry in ledger.entries.values() if entry.release for m in entry.release.manifests}


def build(name):
    """The first letter gives the kind: a volume, a kept object, one that asks, or a plain one."""
    annotations = {"k": ORPHAN, "a": {ALLOW: "false"}}.get(name[0])
    return (o.pvc if name[0] == "v" else o.config_map)(name, annotations=annotations)


NAMES = [*(f"p{number}" for number in range(24)), "v1", "v2", "k1", "a1"]
CONTENTS = st.sets(st.sampled_from(NAMES)).map(lambda names: [build(name) for name in sorted(names)])
WISHES = st.builds(
    wish,
    st.dictionaries(st.sampled_from("xyz"), CONTENTS | st.sampled_from([RENDERING, FAILING])),
    commit=st.sampled_from("123"),
    scope=st.sampled_from(["main", "main", "main", "next"]),
    allow_empty=st.booleans(),
)


@seeded
@given(st.lists(WISHES, min_size=2, max_size=6))
def test_every_object_is_either_declared_or_has_a_tombstone_and_guarded_ones_never_go_unasked(wishes):
    ledger, ever = Ledger(), set()
    for desired in wishes:
        before, ledger = ledger, advance(ledger, desired)
        ever |= declared(ledger)
        assert (
            declared(ledger).isdisjoint(tombstones(ledger))
            and declared(ledger) | tombstones(ledger).keys() == ever
        )
        assert all(name[0] == "p" for name, tombstone in tombstones(ledger).items() if tombstone.unopposed)
        assert all(tombstone.keep for name, tombstone in tombstones(ledger).items() if name[0] == "k")
        for name in (
            name for name in desired.unknown if name in before.entries and before.entries[name].release
        ):
            assert ledger.entries[name].release is before.entries[name].release
        if before.scope != desired.scope:
            assert not any(
                tombstones(ledger)[name].unopposed
                for name in tombstones(ledger).keys() - tombstones(before).keys()
            )


@seeded
@given(st.lists(WISHES, min_size=1, max_size=5))
def test_offering_the_same_again_changes_nothing(wishes):
    assert after(*wishes, wishes[-1]) == after(*wishes)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 15), st.integers(1, 25)), min_size=3, max_size=3),
    st.permutations("xyz"),
)
def test_a_change_is_weighed_alike_in_whatever_order_its_bundles_are_rendered(sizes, order):
    old, new = (
        {n: config_maps(n, size[side]) for n, size in zip("xyz", sizes, strict=True)} for side in (0, 1)
    )
    partly = [wish(new | dict.fromkeys(order[done:], RENDERING), commit="new") for done in (1, 2, 3)]
    removed = sum(max(0, before - now) for before, now in sizes)

    found = holds(after(wish(old), *partly))

    expected = "many" if removed > 10 and removed > sum(before for before, _ in sizes) / 2 else None
    assert len(found) == removed and set(found.values()) <= {expected}


@pytest.mark.parametrize(
    ("before", "removed", "hold"), [(11, 10, None), (12, 11, "many"), (22, 11, None), (21, 11, "many")]
)
def test_the_boundary_of_a_mass_removal(before, removed, hold):
    ledger = after(wish({"x": config_maps("p", before)}), wish({"x": config_maps("p", before - removed)}))
    assert list(holds(ledger).values()) == [hold] * removed


def test_volumes_count_towards_a_mass_removal():
    ledger = after(
        wish({"x": [*config_maps("p", 10), build("v1"), build("v2")]}), wish({"x": config_maps("p", 1)})
    )
    assert holds(ledger) == {f"p{n}": "many" for n in range(1, 10)} | {"v1": "data", "v2": "data"}


def test_earlier_changes_neither_shrink_the_base_nor_add_to_the_count():
    grown = config_maps("q", 100)
    ledger = after(
        wish({"x": config_maps("p", 12)}), wish({"x": config_maps("p", 2) + grown}), wish({"x": grown[11:]})
    )
    assert set(holds(ledger).values()) == {None}


@pytest.mark.parametrize(
    ("before", "now", "hold"), [(10, 5, None), (10, 4, "clusters"), (2, 1, None), (1, 0, "clusters")]
)
def test_the_boundary_of_losing_clusters(before, now, hold):
    first = wish({"x": [build("p1")], "y": [build("p2")]}, clusters=before)
    assert holds(after(first, wish({"y": [build("p2")]}, counts={"x": now}))) == {"p1": hold}


def test_a_bundle_that_is_renamed_and_selects_no_cluster_is_held():
    assert holds(after(wish({"x": [build("p1")]}), wish({}, counts={"renamed": 0}))) == {"p1": "no-bundles"}


def test_a_bundle_that_may_only_be_unreadable_is_held():
    first = wish({"x": [build("p1")], "y": [build("p2")]})
    assert holds(after(first, replace(wish({"y": [build("p2")]}), scan_failed=True))) == {"p1": "scan"}


def test_going_back_to_a_branch_is_a_change_of_scope_even_if_one_bundle_never_left_it():
    main = {"x": [build("p1")], "y": [build("p2")]}
    other = wish({"x": [build("p1"), build("p3")], "y": FAILING}, scope="next")
    assert holds(after(wish(main), other, wish(main))) == {"p3": "scope"}


def test_an_opt_in_that_leaves_git_with_the_object_does_not_count():
    first = wish({"x": [build("p1"), o.crd()]}, delete_crds=True)
    assert list(holds(after(first, wish({"x": [build("p1")]}))).values()) == ["data"]
    assert list(holds(after(first, wish({"x": [build("p1")]}, delete_crds=True))).values()) == [None]


def test_allowing_a_volumes_deletion_does_not_expose_it_to_a_typo():
    objects = [each(name, annotations={ALLOW: "true"}) for each, name in ((o.pvc, "v"), (o.config_map, "p"))]
    assert holds(after(wish({"x": objects}), wish({}, counts={"x": 0}))) == {"v": "clusters", "p": None}


def test_an_object_that_is_replaced_by_a_patch_on_it_is_kept():
    patch = o.manifest("eno.azure.io/v1", "Patch", "p1", patch={"apiVersion": "v1", "kind": "ConfigMap"})
    ledger = after(wish({"x": [build("p1")]}), wish({"x": [patch]}))
    assert tombstones(ledger)["p1"].keep
    assert tombstones(after(wish({"x": [patch, build("p2")]}), wish({"x": [build("p2")]}))) == {}


def rolled_back(ledger, name):
    """The offer that takes one bundle back to its previous release."""
    entry = ledger.entries[name]
    wanted = {other: each for other, each in ledger.entries.items() if each.release}
    wanted[name] = replace(entry, release=entry.previous, event="rollback")
    return Desired(
        commit=ledger.commit, scope=ledger.scope, wanted=wanted, cluster_counts=dict.fromkeys(wanted, 1)
    )


FEW = st.sets(st.sampled_from(NAMES[:8]), min_size=1).map(
    lambda names: [build(name) for name in sorted(names)]
)


@seeded
@given(st.lists(st.tuples(FEW, FEW, st.booleans()), min_size=2, max_size=5))
def test_a_rollback_deletes_only_objects_that_the_ledger_did_not_know_before_the_release(history):
    ledger, new_to_the_release = Ledger(), set()
    for x, y, healthy in history:
        before = ledger
        ledger = advance(before, wish({"x": x, "y": y}), was_healthy=lambda name, healthy=healthy: healthy)
        if "x" not in before.entries or before.entries["x"].release is not ledger.entries["x"].release:
            new_to_the_release = (
                {obj["metadata"]["name"] for obj in x} - declared(before) - tombstones(before).keys()
            )
    if ledger.entries["x"].previous is None:
        return

    undone = tombstones(advance(ledger, rolled_back(ledger, "x")))

    deleted = {name for name in undone.keys() - tombstones(ledger).keys() if undone[name].unopposed}
    assert deleted <= new_to_the_release


LINEAGES = st.builds(Lineage, st.sampled_from(["", "shop", "billing"]), st.sampled_from(["", "main", "next"]))


@seeded
@given(LINEAGES, LINEAGES)
def test_an_object_goes_unasked_only_if_the_same_history_removed_it(old, new):
    first, second = wish({"x": [build("p1"), build("p2")]}), wish({"x": [build("p1")]})

    found = holds(after(replace(first, lineage=old), replace(second, lineage=new)))

    other_origin = old.origin and old.origin != new.origin
    other_branch = old.branch and new.branch and old.branch != new.branch
    assert found == {"p2": "scope" if other_origin or other_branch else None}
