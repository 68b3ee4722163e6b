"""Writes the kustomization that Flux gives to kustomize: the folder's own or a generated one, with the spec's edits."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import replace
from difflib import get_close_matches

from reconciler.api import limits
from reconciler.api.data import Object, encode
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.tree import Tree, TreeEntry
from reconciler.api.yaml_reader import Document
from reconciler.formats.flux.specs import Image, KustomizationSpec, Transformations
from reconciler.render.folders import KUSTOMIZATION_FILES, ByteBudget, Reads, join
from reconciler.render.kustomize import remote
from reconciler.render.kustomize.stage import read_kustomization

_NEARLY = 0.85  # At this similarity, a name is taken for a mistyped `kustomization.yaml`.
# Only these fields of a spec change what kustomize is given.
BUILD_FIELDS = {
    "path", "target_namespace", "name_prefix", "name_suffix", "components", "ignore_missing_components",
    "build_metadata", *Transformations.model_fields,
}  # fmt: skip


def top_kustomization(reads: Reads, spec: KustomizationSpec) -> Document:
    """Returns the kustomization for the folder `reads.directory`, which must exist."""
    folder = reads.directory
    document = read_kustomization(reads, folder, ByteBudget())
    if document is None:
        document = Document(
            {"resources": [f"./{path}" for path in _resources(reads.tree, folder)]}, folder or ".", 0
        )
        value = dict(document.value)
    else:
        value = dict(document.value or {})
        if not value.get("resources"):  # Flux sets this to keep kustomize from calling the file empty.
            value["buildMetadata"] = ["originAnnotations"]
    replaced = {
        "namespace": spec.target_namespace,
        "namePrefix": spec.name_prefix,
        "nameSuffix": spec.name_suffix,
        "buildMetadata": spec.build_metadata,
    }
    value |= {key: given for key, given in replaced.items() if given}
    components = [
        path
        for path in spec.components
        if not spec.ignore_missing_components or reads.resolve(join(folder, path)) is not None
    ]
    _extend(value, "components", components)
    return replace(document, value=transformed(value, spec))


def is_local_path(path: str) -> bool:
    return not (path.startswith("/") or remote.is_remote(path))


def transformed(kustomization: Object, edits: Transformations) -> Object:
    """Returns the kustomization with further patches, and with images merged into its own by name."""
    value = dict(kustomization)
    _extend(
        value, "patches", [each.model_dump(by_alias=True, exclude_defaults=True) for each in edits.patches]
    )
    _extend(value, "patchesStrategicMerge", [encode(each).decode() for each in edits.patches_strategic_merge])
    json_patches = [
        {
            "patch": encode(each.patch).decode(),
            "target": each.target.model_dump(by_alias=True, exclude_defaults=True),
        }
        for each in edits.patches_json6902
    ]
    _extend(value, "patchesJson6902", json_patches)
    for image in edits.images:
        if isinstance(images := value.get("images") or [], list):
            value["images"] = _with_image(images, image)
    return value


def _extend(value: Object, key: str, more: list[Object] | list[str]) -> None:
    if more and isinstance(own := value.get(key) or [], list):  # kustomize reports what is not a list.
        value[key] = [*own, *more]


def _with_image(images: list[Object], image: Image) -> list[Object]:
    given = image.model_dump(by_alias=True, exclude_defaults=True)
    for index, own in enumerate(images):
        if isinstance(own, dict) and own.get("name") == image.name:
            # A tag and a digest both choose the version, so either replaces both.
            dropped = ("newTag", "digest") if image.new_tag or image.digest else ()
            merged = {key: text for key, text in own.items() if key not in dropped} | given
            return [*images[:index], merged, *images[index + 1 :]]
    return [*images, given]


def _resources(tree: Tree, folder: str) -> Iterator[str]:
    """Yields the YAML files below a folder, and the subfolders that have a kustomization, by relative path."""
    for path, entry in _entries(tree, folder):
        if entry.kind == "dir" or path.endswith((".yaml", ".yml")):
            yield path


def unread_files(whole: Tree, seen: Tree, folder: str) -> list[str]:
    """Returns the manifests that a generated kustomization leaves out. `seen` is `whole` without its ignored files."""
    if any(name in seen.listing(folder) for name in KUSTOMIZATION_FILES):
        return []  # A kustomization names its files, so leaving one out is an edit.
    read = set(_resources(seen, folder))
    unread = _entries(whole, folder, leaves_whole=read.__contains__)
    return [
        join(folder, path) for path, entry in unread if path not in read and _is_manifest(whole, path, entry)
    ]


def ignored_files(whole: Tree, seen: Tree, folder: str) -> list[str]:
    """Returns all files below a folder that its source ignores."""
    if whole.resolve(folder) == seen.resolve(folder):
        return []
    paths = (join(folder, path) for path, _ in _entries(whole, folder, leaves_whole=lambda path: False))
    return [path for path in paths if seen.resolve(path) is None]


def _is_manifest(tree: Tree, path: str, entry: TreeEntry) -> bool:
    name = posixpath.basename(path).lower()
    if name.endswith(".md"):  # A README may quote manifests.
        return False
    if name.startswith("kustomization.") or get_close_matches(name, KUSTOMIZATION_FILES, 1, _NEARLY):
        return True
    try:
        # UTF-16 text has a zero beside each letter.
        return entry.kind == "file" and b"apiVersion" in tree.objects.blob(entry.id).replace(b"\0", b"")
    except ReconcilerError:
        return True


def _entries(
    tree: Tree, top: str, leaves_whole: Callable[[str], bool] | None = None
) -> Iterator[tuple[str, TreeEntry]]:
    """Yields files, and the folders that `leaves_whole` chooses. By default those are the ones with a kustomization."""
    pending = [(name, entry) for name, entry in sorted(tree.listing(top).items(), reverse=True)]
    count = 0
    while pending:
        path, entry = pending.pop()
        count += 1
        if count > limits.BUNDLE_FILES:
            problem = f"the folder has over {limits.BUNDLE_FILES:,} files"
            raise InputError(top or ".", None, problem, remedy="add a kustomization.yaml, or a .sourceignore")
        listing = tree.objects.listing(entry.id) if entry.kind == "dir" else {}
        is_whole = (
            leaves_whole(path) if leaves_whole else any(name in listing for name in KUSTOMIZATION_FILES)
        )
        if entry.kind != "dir" or is_whole:
            yield path, entry
        else:
            pending += [
                (posixpath.join(path, name), child) for name, child in sorted(listing.items(), reverse=True)
            ]
