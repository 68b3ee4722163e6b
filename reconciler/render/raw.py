"""Bundles of plain YAML and JSON files, which need no outside program."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from reconciler.api import limits
from reconciler.api.data import digest
from reconciler.api.errors import InputError
from reconciler.api.fleet import Bundle, Options
from reconciler.api.placeholders import looks_like_link_target
from reconciler.api.tree import Objects
from reconciler.api.yaml_reader import Document, decode, read_documents
from reconciler.render import overlays, sops_files
from reconciler.render.folders import Budget, Folder, Walker
from reconciler.render.job import blocks_of, options_error, values_paths
from reconciler.render.objects import may_be_manifest, objects_in
from reconciler.render.overlays import File, Stacks
from reconciler.render.reads import join, within
from reconciler.render.sops import Keys
from reconciler.render.survey import Survey, survey, undeployed

# SOPS leaves keys readable, so a file with none of these is no manifest and needs no key.
_MANIFEST_KEY = re.compile(r'(?im)(^ *|")(apiVersion|kind|metadata|data)"? *:')


@dataclass(frozen=True, slots=True)
class Raw:
    stacks: Stacks

    @property
    def digest(self) -> str:
        return digest([(name, [file.id for file in stack]) for name, stack in self.stacks.items()])

    def contents(self, objects: Objects) -> Iterator[tuple[File, bytes]]:
        budget = Budget()
        for stack in self.stacks.values():
            yield from ((file, budget.spend(file.path, objects.blob(file.id))) for file in stack)

    def encrypted(self, objects: Objects) -> dict[str, bytes]:
        return {file.path: data for file, data in self.contents(objects) if _needs_key(file, data)}

    def objects(self, objects: Objects, decrypted: Mapping[str, bytes], keys: Keys) -> list[Document]:
        budget = Budget()

        def read(file: File) -> list[Document]:
            if file.path in decrypted:
                return read_documents(decrypted[file.path], file.path)
            data = budget.spend(file.path, objects.blob(file.id))
            if _needs_key(file, data):
                keys.require(file.path)
            return read_documents(data, file.path)

        found = []
        for base, *patches in self.stacks.values():
            stacked = read(base)
            for patch in patches:
                stacked = overlays.patched(stacked, read(patch))
            found += objects_in(stacked)
            if len(found) > limits.BUNDLE_OBJECTS:
                break  # Enough for the caller to refuse it.
        return found

    def mentions(self, objects: Objects, name: str) -> bool:
        return any(
            name in (text := decode(data, file.path)) or "ENC[" in text or looks_like_link_target(data)
            for file, data in self.contents(objects)
        )


def _needs_key(file: File, data: bytes) -> bool:
    if not sops_files.format_of(data, file.path):
        return False
    return "_patch." in file.path or bool(_MANIFEST_KEY.search(decode(data, file.path)))


def gather(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> Raw:
    found = survey(walker, root, skip=values_paths(bundle) | {bundle.options_path})
    start = len(root.path) + bool(root.path)
    stacks = {path[start:]: [File(path, id)] for path, id in found.files.items()}
    for name in options.yaml.overlays:
        if overlay := walker.open(join(root.path, f"overlays/{name}")):
            overlays.lay_over(stacks, walker, overlay)
        else:
            problem, remedy = f"there is no overlay {name!r}", f"add overlays/{name}, or correct the name"
            walker.warnings.append(str(options_error(bundle, problem, remedy=remedy)))
    if found.charts or found.kustomizations:
        _report_undeployed(walker, found, bundle)
    return Raw(dict(sorted(stacks.items())))


def _report_undeployed(walker: Walker, found: Survey, bundle: Bundle) -> None:
    """An error, unless they may well be there for other bundles or other clusters."""
    objects = walker.reads.tree.objects
    own = any(may_be_manifest(objects.blob(id), path, lenient=True) for path, id in found.files.items())
    named = [path for _, block in blocks_of(bundle.spec) for path in (block.helm.chart, block.kustomize.dir)]
    for_others = {join(bundle.directory, path) for path in named}
    if own:  # Then overlays/ is Fleet's, and none of it was ever raw.
        for_others |= {
            path for path in found.kustomizations if within(join(bundle.directory, "overlays"), path)
        }
    problems: list[tuple[InputError, bool]] = []
    if folders := [path for path in found.kustomizations if path not in for_others]:
        problems.append(
            (undeployed(folders, "kustomization", "kustomize.dir"), found.has_bundles and not own)
        )
    if folders := [path for path in found.charts if path not in for_others]:
        problems.append((undeployed(folders, "chart", "helm.chart"), found.has_bundles or own))
    for error, harmless in problems:
        if not harmless:
            raise error
        walker.warnings.append(str(error))


def split_templates(raw: Raw, walker: Walker, root: Folder) -> tuple[Raw, dict[str, bytes]]:
    """Takes out the files of `templates/` for Helm, unless they are all plain."""
    if not any(name.startswith("templates/") for name in raw.stacks):
        return raw, {}
    unpatched = {
        n: stack for n, stack in raw.stacks.items() if n.startswith("templates/") and len(stack) == 1
    }
    contents = zip(unpatched, Raw(unpatched).contents(walker.reads.tree.objects), strict=True)
    templates = {name: data for name, (file, data) in contents if not sops_files.format_of(data, file.path)}
    if not any("{{" in decode(data, join(root.path, name)) for name, data in templates.items()):
        return raw, {}
    if folder := walker.open(join(root.path, "templates")):
        for path, id in walker.files(folder, wanted=lambda name: name.endswith(".tpl")):
            templates["templates" + path.removeprefix(folder.path)] = walker.reads.tree.objects.blob(id)
    return Raw({name: stack for name, stack in raw.stacks.items() if name not in templates}), templates
