"""The order of a release: readiness groups, and within each the waves that are sent together."""

from itertools import groupby
from weakref import WeakKeyDictionary

from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key, group_of, wave
from reconciler.api.release import Manifest, Release
from reconciler.interpret.interpreters import Interpreters
from reconciler.runtime.workers import to_worker_thread

Groups = dict[int, list[list[Manifest]]]

_LONGEST_CHAIN = 16
_ORDERS: WeakKeyDictionary[Release, tuple[Interpreters, Groups]] = WeakKeyDictionary()


async def order_of(release: Release, interpreters: Interpreters) -> Groups:
    """Returns a release's manifests by readiness group and wave. The answer is cached for each release."""
    if release not in _ORDERS or _ORDERS[release][0] is not interpreters:
        if any(interpreters.blocks(m.api_version, m.key.kind) for m in release.manifests):
            _ORDERS[release] = interpreters, await to_worker_thread(_order, release, interpreters)
        else:
            _ORDERS[release] = interpreters, _order(release, interpreters)
    return _ORDERS[release][1]


def _order(release: Release, interpreters: Interpreters) -> Groups:
    """Starts from each kind's usual wave, and moves every object behind those that it needs."""
    waves = {manifest.key: wave(manifest.key) for manifest in release.manifests if not manifest.is_patch}
    needs = [(m.key, key) for m in release.manifests for key in needed_by(m, interpreters) if key in waves]
    needs += [(m.key, m.account) for m in release.manifests if m.account in waves]
    for _ in range(_LONGEST_CHAIN):  # Bounded, because rules may name each other.
        late = [(key, needed) for key, needed in needs if key != needed and waves[key] <= waves[needed]]
        if not late:
            break
        waves.update({key: waves[needed] + 1 for key, needed in late})

    first = min((manifest.policy.readiness_group for manifest in release.manifests), default=0)
    last_wave = max(waves.values(), default=0) + 1

    def rank(manifest: Manifest) -> tuple[int, int]:
        group = manifest.policy.readiness_group
        if manifest.is_patch:
            return group, last_wave
        # A Namespace or CRD with no group of its own must not wait behind the objects that need it.
        if wave(manifest.key) == 0 and group == 0:
            group = min(first, 0)
        return group, waves[manifest.key]

    groups = groupby(sorted(release.manifests, key=rank), lambda manifest: rank(manifest)[0])
    return {number: [list(members) for _, members in groupby(group, rank)] for number, group in groups}


def needed_by(manifest: Manifest, interpreters: Interpreters) -> list[Key]:
    """Returns the objects that an interpreter names as a manifest's dependencies. A failing rule names none."""
    if manifest.is_patch or not interpreters.has(manifest.api_version, manifest.key.kind, "dependencies"):
        return []
    try:
        refs = interpreters.dependencies(manifest.parse())
    except ReconcilerError:
        return []
    namespace = manifest.key.namespace
    return [
        Key(group_of(ref["apiVersion"]), ref["kind"], ref.get("namespace") or namespace, ref["name"])
        for ref in refs
        if ref.get("name")
    ]
