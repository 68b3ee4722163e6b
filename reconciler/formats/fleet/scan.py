"""From a tree to its bundles. Work follows change: what an earlier scan read is not read again."""

import asyncio
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from reconciler.api import quota
from reconciler.api.data import deep_merge, dig, encode
from reconciler.api.errors import InputError, InputErrors, ReconcilerError
from reconciler.api.fleet import Bundle, Customization, FleetFile, Options
from reconciler.api.names import release_name
from reconciler.api.schema import parse
from reconciler.api.tree import Tree
from reconciler.api.yaml_reader import Document, read_one
from reconciler.formats.fleet import search
from reconciler.render.folders import FLEET_FILES, Budget, Footprint, Reads, join, within
from reconciler.render.job import Access, blocks_of
from reconciler.render.sops import Keys, sops_format

_Place = tuple[str, str]  # A folder, and the options file that `bundles` gives it.


@dataclass(frozen=True, slots=True)
class Failure:
    directory: str
    error: ReconcilerError


@dataclass(frozen=True, slots=True)
class Scan:
    """A bundle in neither map has left the repository, unless there are `errors`: then it is unknown."""

    bundles: Mapping[str, Bundle]
    failures: Mapping[str, Failure]
    errors: Sequence[ReconcilerError]
    warnings: Sequence[str]


@dataclass(frozen=True, slots=True)
class _Draft:
    """A bundle whose values files are read, but not yet decrypted or merged."""

    bundle: Bundle
    values_files: Mapping[str, bytes]

    def encrypted(self) -> dict[str, bytes]:
        return {path: data for path, data in self.values_files.items() if sops_format(data, path)}

    def finish(self, decrypted: Mapping[str, bytes]) -> Bundle:
        if not self.values_files:
            return self.bundle
        values = {path: _values(data, path) for path, data in {**self.values_files, **decrypted}.items()}
        sizes = {path: quota.count_values(encode(content)) for path, content in values.items()}
        unmerged = set(values)

        def folded(block: _Block) -> _Block:
            merged = block.helm.values
            for name in block.helm.values_files:
                path = join(self.bundle.directory, name)
                # A merge copies maps. Reading a file has paid for its first one.
                quota.charge("values", len(merged) + (0 if path in unmerged else sizes[path]), path)
                unmerged.discard(path)
                merged = deep_merge(merged, values[path])
            if not block.helm.values_files:
                return block
            return block.model_copy(update={"helm": block.helm.model_copy(update={"values": merged})})

        spec = folded(self.bundle.spec)
        lists = {
            key: [folded(block) for block in blocks]
            for key in ("targets", "target_customizations")
            if (blocks := getattr(spec, key))
        }
        return replace(self.bundle, spec=spec.model_copy(update=lists), sensitive=bool(decrypted))


@dataclass(slots=True)
class _Reading:
    """What one place held. With no bundle, draft or error, it held nothing to deploy."""

    id: str
    name: str
    bundle: Bundle | None = None
    draft: _Draft | None = None
    error: ReconcilerError | None = None
    elsewhere: Footprint | None = None
    warnings: list[str] = field(default_factory=list)

    def holds(self, id: str, tree: Tree) -> bool:
        lasting = self.error is None or isinstance(self.error, InputError | InputErrors)
        return self.id == id and lasting and (self.elsewhere is None or self.elsewhere.holds(tree))


class Scanner:
    def __init__(self, access: Access) -> None:
        self._repo, self._keys = access.repo, Keys(access)
        self._quota = access.quota
        self._subtrees: dict[str, search.Subtree] = {}
        self._readings: dict[_Place, _Reading] = {}

    async def scan(self, tree: Tree) -> Scan:
        errors: list[ReconcilerError] = []
        warnings: list[str] = []
        readings = await asyncio.to_thread(self._read_all, tree, errors, warnings)
        self._quota.keep_only({directory for directory, _ in readings})
        await asyncio.gather(*(self._decrypt(reading) for reading in readings.values() if reading.draft))
        self._readings = readings
        return await asyncio.to_thread(_collect, readings, errors, warnings)

    def _read_all(
        self, tree: Tree, errors: list[ReconcilerError], warnings: list[str]
    ) -> dict[_Place, _Reading]:
        readings: dict[_Place, _Reading] = {}
        subtrees: dict[str, search.Subtree] = {}
        searching = search.Search(tree.objects)
        listed = [(entry.base, entry.options) for entry in self._repo.spec.bundles]
        for path, options in listed or [(path, "") for path in self._repo.spec.paths or [""]]:
            try:
                roots, unreadable = search.expand(tree, path, literally=bool(listed))
            except ReconcilerError as error:
                errors.append(error)
                readings |= self._unknown(join("", path), error, readings)
                continue
            for link, problem in unreadable.items():
                errors.append(problem)
                readings |= self._unknown(link, problem, readings)
            if not (roots or unreadable):
                warnings.append(f"the path {path} matches no folder")
            for root, id in roots.items():
                if listed:
                    readings[root, options] = self._reading(tree, (root, options), id)
                else:
                    subtrees[root] = searching.subtree(id, self._subtrees.get(root))
                    self._read_below(tree, root, subtrees[root], readings, errors)
        self._subtrees = subtrees
        return readings

    def _read_below(
        self,
        tree: Tree,
        root: str,
        subtree: search.Subtree,
        readings: dict[_Place, _Reading],
        errors: list[ReconcilerError],
    ) -> None:
        prefix = root and root + "/"
        nested = {prefix + path if path else root: id for path, id in subtree.bundles.items()}
        for directory, id in nested.items():
            readings[directory, ""] = self._reading(tree, (directory, ""), id)
        if root not in nested:
            readings[root, ""] = self._reading(tree, (root, ""), subtree.id, nested)
        for path, error in subtree.unreadable.items():
            errors.append(ReconcilerError(f"{join(root, path) or '.'} cannot be read: {error}"))
            readings |= self._unknown(join(root, path), errors[-1], readings)

    def _unknown(
        self, directory: str, error: ReconcilerError, known: Mapping[_Place, _Reading]
    ) -> dict[_Place, _Reading]:
        """The bundles last seen below a folder that cannot be read now."""
        return {
            place: _Reading("", was.name, error=error)
            for place, was in self._readings.items()
            if within(directory, place[0]) and place not in known and (was.bundle or was.error)
        }

    def _reading(
        self, tree: Tree, place: _Place, id: str, nested: Mapping[str, str] | None = None
    ) -> _Reading:
        """`nested` is given for a folder that is a bundle only if it has manifests outside those."""
        before = self._readings.get(place)
        if before and before.holds(id, tree):
            return before
        derived = release_name(join(self._repo.name, f"{place[0]}/{posixpath.splitext(place[1])[0]}"))
        reading, reads = _Reading(id, before.name if before else derived), Reads(tree, place[0])
        try:
            with self._quota.for_bundle(place[0], "scan"):
                if nested is None or search.is_bundle(reads, nested):
                    _load(reading, reads, place[1], derived)
        except ReconcilerError as error:
            reading.error = error
        if reads.elsewhere or reading.error:
            # After a failure, what else would have been read is unknown.
            reading.elsewhere = Footprint(tree.id, reads.elsewhere, floating=reading.error is not None)
        return reading

    async def _decrypt(self, reading: _Reading) -> None:
        assert reading.draft
        draft, reading.draft = reading.draft, None
        try:
            with self._quota.for_bundle(draft.bundle.directory, "decrypt"):
                decrypted = await self._keys.decrypt_all(draft.encrypted())
                reading.bundle = await asyncio.to_thread(draft.finish, decrypted)
        except ReconcilerError as error:
            reading.error = error


def _load(reading: _Reading, reads: Reads, options: str, derived: str) -> None:
    listing = reads.tree.listing(reads.directory)
    options = options or next((name for name in FLEET_FILES if name in listing), "")
    document = _read_options(reads, join(reads.directory, options)) if options else None
    keys = document.value if document and isinstance(document.value, dict) else {}
    named = dig({key.lower(): value for key, value in keys.items()}, "name")
    reading.name = named if named and isinstance(named, str) else derived  # Known even if the rest is bad.
    draft = _draft(reads, document, derived, reading.warnings)
    reading.name = draft.bundle.name
    if draft.encrypted():
        reading.draft = draft
    else:
        reading.bundle = draft.finish({})


def _collect(readings: Mapping[_Place, _Reading], errors: list[ReconcilerError], warnings: list[str]) -> Scan:
    bundles: dict[str, Bundle] = {}
    failures: dict[str, Failure] = {}
    first: dict[str, _Place] = {}
    for place, reading in readings.items():
        warnings += reading.warnings
        if not (reading.bundle or reading.error):
            continue
        if (other := first.setdefault(reading.name, place)) != place:
            bundles.pop(reading.name, None)
            failures[reading.name] = Failure(other[0], _duplicate(reading.name, other, place))
        elif reading.error:
            failures[reading.name] = Failure(place[0], reading.error)
        elif reading.bundle:
            bundles[reading.name] = reading.bundle
    return Scan(bundles, failures, errors, warnings)


def _duplicate(name: str, one: _Place, other: _Place) -> InputError:
    problem = f"this bundle and {join(*other) or '.'} are both named {name!r}"
    return InputError(join(*one) or ".", None, problem, remedy="give one another `name` in its fleet.yaml")


_Block = TypeVar("_Block", bound=Options)
_NO_OPTIONS = FleetFile.model_construct()


def _read_options(reads: Reads, path: str) -> Document:
    data = reads.read(path)
    if data is None:
        raise InputError(path, None, "this options file does not exist", remedy="add it, or correct the path")
    if sops_format(data, path):
        remedy = "move the secret values to an encrypted file under helm.valuesFiles"
        raise InputError(path, None, "an options file cannot be encrypted", remedy=remedy)
    return read_one(data, path)


def _draft(reads: Reads, document: Document | None, name: str, warnings: list[str]) -> _Draft:
    if document is None:
        return _Draft(Bundle(name=name, directory=reads.directory, options_path="", spec=_NO_OPTIONS), {})
    spec = parse(FleetFile, document, warnings)
    files: dict[str, bytes] = {}
    budget = Budget()
    for at, block in blocks_of(spec):
        if isinstance(block, Customization) and block.blank:
            remedy = "give it a criterion; `clusterSelector: {}` matches all"
            warnings.append(str(document.error(at, "this entry matches no cluster", remedy=remedy)))
        for index, listed in enumerate(block.helm.values_files):
            path = join(reads.directory, listed)
            if path in files:
                continue
            if (data := reads.read(path)) is None:
                remedy = "add it, or give its path from the bundle's folder"
                place = (*at, "helm", "valuesFiles", index)
                raise document.error(place, f"the values file {path} does not exist", remedy=remedy)
            files[path] = budget.spend(path, data)
    bundle = Bundle(name=spec.name or name, directory=reads.directory, options_path=document.path, spec=spec)
    return _Draft(bundle, files)


def _values(data: bytes, path: str) -> Mapping[str, object]:
    document = read_one(data, path)
    if not isinstance(document.value, dict | None):
        raise document.error((), "a values file should be a map of keys", remedy="correct it")
    return document.value or {}
