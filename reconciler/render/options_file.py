"""Reads a bundle's `fleet.yaml`, and folds the values files that it names into its values."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from reconciler.api import quota
from reconciler.api.data import deep_merge, encode
from reconciler.api.errors import InputError
from reconciler.api.fleet import Bundle, Customization, FleetFile, Options
from reconciler.api.schema import parse
from reconciler.api.yaml_reader import Document, Path, read_one
from reconciler.render import sops_files
from reconciler.render.folders import Budget
from reconciler.render.reads import Reads, join

_Block = TypeVar("_Block", bound=Options)
_NO_OPTIONS = FleetFile.model_construct()


@dataclass(frozen=True, slots=True)
class Draft:
    """A bundle whose values files are read, but not yet decrypted or merged."""

    bundle: Bundle
    values_files: Mapping[str, bytes]

    def encrypted(self) -> dict[str, bytes]:
        return {path: data for path, data in self.values_files.items() if sops_files.format_of(data, path)}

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


def blocks_of(spec: FleetFile) -> Iterator[tuple[Path, Options]]:
    """The base options and each customization, with its place in the file."""
    yield (), spec
    for key, blocks in (("targets", spec.targets), ("targetCustomizations", spec.target_customizations)):
        yield from (((key, index), block) for index, block in enumerate(blocks))


def read_options(reads: Reads, path: str) -> Document:
    data = reads.read(path)
    if data is None:
        raise InputError(path, None, "this options file does not exist", remedy="add it, or correct the path")
    if sops_files.format_of(data, path):
        remedy = "move the secret values to an encrypted file under helm.valuesFiles"
        raise InputError(path, None, "an options file cannot be encrypted", remedy=remedy)
    return read_one(data, path)


def draft(reads: Reads, document: Document | None, name: str, warnings: list[str]) -> Draft:
    if document is None:
        return Draft(Bundle(name=name, directory=reads.directory, options_path="", spec=_NO_OPTIONS), {})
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
    return Draft(bundle, files)


def values_paths(bundle: Bundle) -> set[str]:
    return {join(bundle.directory, n) for _, block in blocks_of(bundle.spec) for n in block.helm.values_files}


def options_error(bundle: Bundle, problem: str, *, remedy: str) -> InputError:
    """For a merged option, whose line is no longer known."""
    where = bundle.options_path or posixpath.join(bundle.directory, "fleet.yaml")
    return InputError(where, None, problem, remedy=remedy)


def _values(data: bytes, path: str) -> Mapping[str, object]:
    document = read_one(data, path)
    if not isinstance(document.value, dict | None):
        raise document.error((), "a values file should be a map of keys", remedy="correct it")
    return document.value or {}
