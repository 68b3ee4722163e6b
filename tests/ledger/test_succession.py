from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.release import Settings, make_release
from reconciler.ledger.entries import Entry, Origin
from reconciler.ledger.succession import succeed
from tests.support import objects as o


def wanted(version, *, atomic=True):
    release = make_release([o.config_map("map", "shop", version=str(version))], Settings(atomic=atomic))
    return Entry(release=release, origin=Origin(input=f"{version}-{atomic}"))


def failed(entry):
    return entry.with_progress(failed_release=entry.release.id, failure="it failed")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=12))
def test_an_atomic_bundle_always_ends_on_its_last_release_that_worked(commits):
    """Odd versions fail. Each commit meets either the same process or a new one."""
    entry, good = None, ()
    for version, watched in commits:
        new = wanted(version)
        was_healthy = not entry.progress.failed_release if entry and watched else None
        entry = succeed(entry, new, str(version), 0, was_healthy)
        if version % 2 == 0:
            entry, good = entry.with_progress(healthy_in=entry.run), new.release.manifests
        elif not entry.progress.failed_release:
            entry = succeed(failed(entry), new, str(version), 0, False)
        assert entry.release.manifests == good
        assert bool(entry.progress.failure) == bool(version % 2)
        assert succeed(entry, new, str(version), 0, None) is entry


def test_turning_atomic_on_goes_back_to_what_was_deployed_even_if_it_was_never_ready():
    first, second = wanted(0, atomic=False), wanted(1)
    entry = succeed(succeed(None, first, "a", 0, None), second, "b", 0, False)
    entry = succeed(failed(entry), replace(second, paused=True), "b", 0, False)
    assert (entry.release, entry.commit, entry.event, entry.paused) == (first.release, "a", "rollback", True)


def test_an_entry_stays_sensitive_until_a_plain_release_has_replaced_every_value():
    secret = Entry(release=make_release([o.config_map("map", "shop")], Settings(sensitive=True)))
    entry = succeed(None, secret, "a", 0, None)

    for version, was_healthy, sensitive in [(1, True, True), (2, False, True), (3, True, False)]:
        entry = succeed(entry, wanted(version), str(version), 0, was_healthy)
        assert entry.sensitive is sensitive


def test_a_rollback_brings_back_what_its_release_was_rendered_from():
    def rendered(version):
        origin = Origin(input=f"input-{version}", content=f"files-{version}", answers={"api": str(version)})
        return replace(wanted(version), origin=origin)

    entry = succeed(succeed(None, rendered(0), "a", 0, None), rendered(1), "b", 0, True)

    entry = succeed(failed(entry), rendered(1), "b", 0, False)

    assert entry.origin == replace(rendered(0).origin, input="input-1")
