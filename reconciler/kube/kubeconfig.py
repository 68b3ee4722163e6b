"""Picks one context out of kubeconfig files.

The `kubernetes` package's own merge lets the last file's `current-context` win. kubectl takes the first,
and a tool that disagrees with kubectl about that deploys to the wrong cluster.
"""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from reconciler.model.data import Object, clone, dig
from reconciler.model.errors import UsageError
from reconciler.model.yaml_reader import read_one

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True, slots=True, kw_only=True)
class Address:
    """Where to find a cluster's credentials. With nothing set, where kubectl would."""

    paths: str = ""
    content: bytes = field(default=b"", repr=False)
    context: str = ""


@dataclass(frozen=True, slots=True)
class Context:
    name: str
    cluster: Object = field(repr=False)
    user: Object = field(repr=False)


def select(address: Address) -> Context | None:
    """None if nothing was asked for and there is no kubeconfig."""
    files = [_index(address.content, "kubeConfigSecret")] if address.content else _files(address)
    if not files and not address.context:
        return None

    def first(section: str, name: str) -> Object:
        for file in files:
            if name in file[section]:
                found: Object = clone(file[section][name])
                return found
        problem = f"the kubeconfig has no {_SECTIONS[section]} {name!r}"
        raise UsageError(f"{problem}; see `kubectl config get-contexts`, or pass --kubeconfig")

    name = address.context or next((file["current"] for file in files if file["current"]), "")
    if not name:
        raise UsageError("the kubeconfig has no current context; pass --context")
    context = first("contexts", name)
    user = first("users", context["user"]) if context.get("user") else {}
    return Context(name, first("clusters", context.get("cluster", "")), user)


def _files(address: Address) -> list[Object]:
    listed = address.paths or os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = []
    for path in (Path(part).expanduser().absolute() for part in listed.split(os.pathsep) if part):
        try:
            stat = path.stat()
            files.append(_read(path, (stat.st_mtime_ns, stat.st_size, stat.st_ino)))
        except OSError as error:
            if address.paths or not isinstance(error, FileNotFoundError):
                raise UsageError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
    return files


@lru_cache(maxsize=64)
def _read(path: Path, version: object) -> Object:
    """Thousands of clusters may share one file."""
    file = _index(path.read_bytes(), str(path))
    for block in (*file["clusters"].values(), *file["users"].values()):
        block.update({key: str(path.parent / block[key]) for key in _PATH_FIELDS if block.get(key)})
        if os.sep in (command := dig(block, "exec", "command") or ""):
            block["exec"]["command"] = str(path.parent / command)
    return file


def _index(content: bytes, name: str) -> Object:
    config = read_one(content, name).value or {}
    try:
        index: Object = {
            section: {str(entry["name"]): dict(entry.get(key) or {}) for entry in config.get(section) or []}
            for section, key in _SECTIONS.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(f"{name} is not a kubeconfig; check it with `kubectl config view`") from None
    return index | {"current": str(config.get("current-context") or "")}
