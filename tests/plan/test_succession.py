from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model.ledger import Entry, Origin
from reconciler.model.release import Settings, make_release
from reconciler.plan.succession import FAILED, FAILURE, HEALTHY, succeed
from tests.support import objects as o


def wanted(version, *, atomic=True):
    release = make_release([o.config_map("map", "shop", version=str(version))], Settings(atomic=atomic))
    return Entry(release=release, origin=Origin(input=f"{version}-{atomic}"))


def failed(entry):
    return replace(entry, notes={**entry.notes, FAILED: entry.release.id, FAILURE: "it failed"})


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=12))
def test_an_atomic_bundle_always_ends_on_its_last_release_that_worked(commits):
    """Odd versions fail. Each commit meets either the same process or a new one."""
    entry, good = None, ()
    for version, watched in commits:
        new = wanted(version)
        was_healthy = FAILED not in entry.notes if entry and watched else None
        entry = succeed(entry, new, str(version), 0, was_healthy)
        if version % 2 == 0:
            entry, good = replace(entry, notes={**entry.notes, HEALTHY: entry.run}), new.release.manifests
        elif FAILED not in entry.notes:
            entry = succeed(failed(entry), new, str(version), 0, False)
        assert entry.release.manifests == good
        assert (FAILURE in entry.notes) == bool(version % 2)
        assert succeed(entry, new, str(version), 0, None) is entry


def test_turning_atomic_on_goes_back_to_what_was_deployed_even_if_it_was_never_ready():
    first, second = wanted(0, atomic=False), wanted(1)
    entry = succeed(succeed(None, first, "a", 0, None), second, "b", 0, False)
    entry = succeed(failed(entry), replace(second, paused=True), "b", 0, False)
    assert (entry.release, entry.commit, entry.event, entry.paused) == (first.release, "a", "rollback", True)
