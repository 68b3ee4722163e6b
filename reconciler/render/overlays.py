"""Fleet's overlays: folders of files that add to, replace or patch a raw bundle's files."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import jsonpatch
import orjson
from jsonpointer import JsonPointerException, resolve_pointer

from reconciler.api import limits, quota
from reconciler.api.data import Json, clone, dig, encode
from reconciler.api.errors import InputError
from reconciler.api.secrecy import HIDDEN, is_name
from reconciler.api.yaml_reader import Document, check_nesting
from reconciler.render import strategic
from reconciler.render.folders import KUSTOMIZATION_FILES, Folder, Walker
from reconciler.render.reads import join
from reconciler.render.survey import has_manifest_name, undeployed


class File(NamedTuple):
    path: str
    id: str


Stacks = dict[str, list[File]]  # By path in the bundle: a file, then the patches to it.


def lay_over(stacks: Stacks, walker: Walker, overlay: Folder) -> None:
    """Whole files go first, so that an overlay can patch a file that it adds."""
    if overlay.holds(*KUSTOMIZATION_FILES):
        raise undeployed([overlay.path], "kustomization", "kustomize.dir")
    files = [File(*found) for found in walker.files(overlay, wanted=has_manifest_name)]
    for file in sorted(files, key=lambda file: "_patch." in posixpath.basename(file.path)):
        folder, name = posixpath.split(file.path[len(overlay.path) + 1 :])
        target = join(folder, name.replace("_patch.", ".", 1))
        if "_patch." not in name:
            stacks[target] = [file]
        elif target in stacks:
            stacks[target].append(file)
        else:
            remedy = "name the patch after the file it changes, with the same extension and folder"
            raise InputError(file.path, None, f"the bundle has no {target} to patch", remedy=remedy)


def patched(documents: Sequence[Document], patches: Sequence[Document]) -> list[Document]:
    result = list(documents)
    for patch in patches:
        index = _target(result, patch, alone=len(patches) == 1)
        base = result[index]
        # Each patch goes through the file's documents and through its target, so their product must be bounded.
        quota.charge("values", len(result) + quota.count_values(encode(base.value)), patch.path, patch.line)
        if value := _apply(base.value, patch):
            _check_depth(value, patch)
            result[index] = Document(value, base.path, base.line, base.text)
        else:
            del result[index]
    return result


def _target(documents: Sequence[Document], patch: Document, *, alone: bool) -> int:
    """A patch picks its document by the kind, name and namespace it gives. With none, it takes the first."""
    if alone and len(documents) == 1:
        return 0  # As in Fleet, it may even rename it.
    fields = (("kind",), ("metadata", "name"), ("metadata", "namespace"))
    matches = list(range(len(documents)))
    for at in fields:
        wanted = dig(patch.value, *at)
        narrower = [i for i in matches if dig(documents[i].value, *at) == wanted]
        if wanted is not None and (narrower or at[-1] != "namespace"):  # A patch may set the namespace.
            matches = narrower
    if matches and (matches[0] == 0 or len(matches) == 1):
        return matches[0]
    problem = f"the patch fits {len(matches)} documents of its file"
    raise patch.error((), problem, remedy="give it the kind and metadata.name of exactly one")


def _apply(base: Json, patch: Document) -> Json:
    if isinstance(patch.value, list):
        return _json_patch(base, patch)
    if not (isinstance(patch.value, dict) and isinstance(base, dict)):
        raise patch.error((), "this is not a patch", remedy="write a map to merge, or a list of operations")
    try:
        return strategic.merge(base, patch.value)
    except ValueError as error:
        raise patch.error((), f"the patch cannot be merged: {error}", remedy="correct it") from None


def _json_patch(base: Json, patch: Document) -> Json:
    value = clone(base)
    for index, operation in enumerate(patch.value):
        try:
            if dig(operation, "op") == "copy":
                copied = encode(resolve_pointer(value, operation.get("from")))
                quota.charge("copies", quota.copy_size(copied), patch.path, patch.line)
            value = jsonpatch.apply_patch(value, [operation], in_place=True)
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError, ValueError):
            # Their messages quote the object, which may be a Secret.
            path = str(dig(operation, "path"))
            problem = f"operation {index + 1} fails at {path if is_name(path) else HIDDEN}"
            raise patch.error((index,), problem, remedy="check its op, path and value") from None
    return value


def _check_depth(value: Json, patch: Document) -> None:
    try:
        check_nesting(value)
    except orjson.JSONEncodeError:
        problem = f"the patch makes values nest more than {limits.NESTING} deep"
        raise patch.error((), problem, remedy="flatten them") from None
