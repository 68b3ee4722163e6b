"""Reads a chart's files into memory, within the limits, from an archive or from a folder of a Git tree."""

import gzip
import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.errors import InputError
from reconciler.api.tree import Tree, broken_link, may_be_folder
from reconciler.sources.charts.ignore import FolderFiles, leads_to_folder, read_helmignore


class _Refused(Exception):
    pass


def unpack_chart(data: bytes, path: str, subdir: str = "") -> dict[str, bytes]:
    """Unpacks the chart in `subdir`, or else the one at the archive's top or in its only folder."""
    files = unpack(data, path)
    prefix = _find_chart(files, path, subdir)
    return {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}


def unpack(data: bytes, path: str, what: str = "the chart") -> dict[str, bytes]:
    """Unpacks a tar, tar.gz or zip archive. Nothing in it is ever created on disk."""
    files: dict[str, bytes] = {}
    try:
        for count, (name, content) in enumerate(_from_zip(data) if data[:2] == b"PK" else _from_tar(data)):
            clean = posixpath.normpath(name.replace("\\", "/"))
            if clean.split("/")[0] in ("", ".."):
                raise _Refused("holds a path that leads outside it")
            if count >= limits.BUNDLE_FILES:
                raise _Refused(f"holds more than {limits.BUNDLE_FILES:,} files")
            if not posixpath.basename(clean).startswith("._"):  # macOS's tar adds these.
                files[clean] = content
    except _Refused as refusal:
        raise InputError(path, None, f"the archive {refusal}", remedy="package the chart again") from None
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError):
        problem = f"{what} is not a readable tar, tar.gz or zip archive"
        raise InputError(path, None, problem, remedy="make one with `helm package`") from None
    return files


def _find_chart(files: dict[str, bytes], path: str, subdir: str) -> str:
    folders = [name.removesuffix("Chart.yaml") for name in files if posixpath.basename(name) == "Chart.yaml"]
    if subdir:  # As in go-getter, `*` stands for a folder whose name holds the version.
        wanted = subdir.split("/")
        found = [
            folder
            for folder in folders
            if folder.count("/") == len(wanted)
            and all(want in ("*", step) for want, step in zip(wanted, folder.split("/"), strict=False))
        ]
    else:
        found = [""] if "" in folders else [folder for folder in folders if folder.count("/") == 1]
    if len(found) != 1:
        problem = f"the archive holds {len(found) or 'no'} Chart.yaml in {subdir or 'its top folder'}"
        raise InputError(path, None, problem, remedy="name the chart's folder after // in the URL")
    return found[0]


def _from_tar(data: bytes) -> Iterator[tuple[str, bytes]]:
    if data[:2] == b"\x1f\x8b":
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.BUNDLE_BYTES + 1)
    _check_size(len(data))
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            # Links are passed over: helm never packs one, and a source archive may hold them elsewhere.
            if member.isreg() and not member.issparse():
                yield member.name, data[member.offset_data : member.offset_data + member.size]


def _from_zip(data: bytes) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        _check_size(sum(member.file_size for member in members))
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _Refused("uses a compression other than deflate")  # Python cannot bound the others.
            with archive.open(member) as stream:
                yield member.filename, stream.read(member.file_size)


def _check_size(size: int) -> None:
    if size > limits.BUNDLE_BYTES:
        raise _Refused(f"unpacks to more than {limits.BUNDLE_BYTES // limits.MIB} MiB")


class Folder(NamedTuple):
    tree: Tree
    path: str


def files_in(folder: Folder) -> FolderFiles:
    """Reads a chart's folder as helm does: through links, and without what its `.helmignore` matches."""
    tree = folder.tree
    files = FolderFiles(read_helmignore(tree, folder.path), folder.path)
    pending = [""]
    while pending:
        name = pending.pop()
        path = posixpath.join(folder.path, name)
        with files.reading(name):
            found = tree.resolve(path)
            if found and found[1].kind == "dir":
                for child, entry in tree.objects.listing(found[1].id).items():
                    is_folder = leads_to_folder(tree, posixpath.join(path, child), entry)
                    if files.admits(posixpath.join(name, child), is_folder=is_folder):
                        pending.append(posixpath.join(name, child))
            elif found:
                files.read(name, tree, found[1].id)
            elif name and (may_be_folder(name) or name.endswith((".yaml", ".yml", ".json", ".tpl", ".tgz"))):
                raise broken_link(path)
    return files
