"""The objects that one repository's ledger wants, by the identity that the cluster gives them."""

from collections.abc import Iterable, Mapping
from functools import reduce

from reconciler.api.data import Object, deep_merge
from reconciler.api.kinds import CRD, NAMESPACE, Key
from reconciler.api.ledger import Entry, Identity
from reconciler.api.release import Manifest, Release, make_manifest
from reconciler.converge.item import Item
from reconciler.interpret.interpreters import Interpreters
from reconciler.kube.discovery import Catalog


class Index:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self.items: dict[Key, Item] = {}
        self.claims: dict[Key, dict[str, Manifest]] = {}  # By bundle. Only a Namespace may have several.
        self.patches: dict[tuple[str, Manifest], Item] = {}
        self.dependants: list[str] = []  # The bundles that have `dependsOn`, also those that are leaving.
        self._crds: set[Key] = set()
        self._releases: dict[str, Release] = {}
        self._entries: Mapping[str, Entry] = {}
        self._catalog = Catalog()
        self._interpreters: Interpreters | None = None

    def follow(
        self, entries: Mapping[str, Entry], catalog: Catalog, interpreters: Interpreters, *, fresh: bool
    ) -> set[str]:
        """Returns the bundles that are affected. The work is proportional to what changed."""
        releases = {name: entry.release for name, entry in entries.items() if entry.release}
        everything = self.outdated(catalog, interpreters)
        names = {
            n
            for n in releases.keys() | self._releases.keys()
            if everything or releases.get(n) is not self._releases.get(n)
        }
        touched: set[Key] = set()
        old_patches = {}
        for name in names & self._releases.keys():
            for manifest in self._releases[name].manifests:
                if manifest.is_patch:
                    old_patches[name, manifest.digest] = self.patches.pop((name, manifest))
                else:
                    touched.add(key := self._catalog.identify(manifest.key))
                    self.claims[key].pop(name, None)
        self._releases, self._catalog, self._interpreters = releases, catalog, interpreters
        self._entries = entries
        self.dependants = [name for name, entry in entries.items() if entry.depends_on]
        for name in names & releases.keys():
            for manifest in releases[name].manifests:
                key = catalog.identify(manifest.key)
                if manifest.is_patch:
                    item = old_patches.get((name, manifest.digest)) or Item(key, self._identity)
                    item.key, self.patches[name, manifest] = key, item
                    item.assign(name, manifest, releases[name].settings, retains=False, fresh=fresh)
                else:
                    touched.add(key)
                    self.claims.setdefault(key, {})[name] = manifest
        for key in touched:
            names.update(self.claims[key])
            self.award(key, fresh=fresh)
        return names

    def outdated(self, catalog: Catalog, interpreters: Interpreters) -> bool:
        return catalog is not self._catalog or interpreters is not self._interpreters

    def crds(self, group: str) -> Iterable[Item]:
        return (self.items[key] for key in self._crds if key.name.partition(".")[2] == group)

    def item(self, bundle: str, manifest: Manifest) -> Item:
        return (
            self.patches[bundle, manifest]
            if manifest.is_patch
            else self.items[self._catalog.identify(manifest.key)]
        )

    def award(self, key: Key, to: str | None = None, *, fresh: bool = True) -> None:
        """Gives an object to one of the bundles that claim it: by default, to the one that has it."""
        claims = self.claims[key]
        if not claims:
            del self.claims[key]
            self.items.pop(key, None)
            self._crds.discard(key)
            return
        if key.type == CRD:
            self._crds.add(key)
        item = self.items.get(key)
        holder = next(name for name in (to, item and item.bundle, min(claims)) if name in claims)
        assert holder and self._interpreters
        manifest, settings = claims[holder], self._releases[holder].settings
        if key.type == NAMESPACE and len(claims) > 1:
            holder = min(claims)
            settings = self._releases[holder].settings
            manifest = make_manifest(reduce(deep_merge, _distinct(claims)), settings)
        retains = self._interpreters.has(manifest.api_version, key.kind, "retain") and (
            self._interpreters.blocks(manifest.api_version, key.kind)
            or self._interpreters.retains(manifest.parse())
        )
        if item is None:
            item = self.items[key] = Item(key, self._identity)
            item.introduced = fresh
        origin = self._entries[holder].origin
        item.release_name = origin.release_name if origin.unpinned else ""
        item.assign(holder, manifest, settings, retains=retains, fresh=fresh)


def _distinct(claims: Mapping[str, Manifest]) -> Iterable[Object]:
    by_digest = {claims[name].digest: claims[name] for name in sorted(claims, reverse=True)}
    return (manifest.parse() for manifest in by_digest.values())
