"""Picks one context out of kubeconfig files, and writes renewed tokens back to them.

The `kubernetes` package's own merge lets the last file's `current-context` win. kubectl takes the first,
and a tool that disagrees with kubectl about that deploys to the wrong cluster. The package also writes
a kubeconfig without taking kubectl's lock.
"""

import base64
import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from reconciler.api.data import Object, clone, dig
from reconciler.api.errors import UsageError
from reconciler.api.yaml_reader import read_one
from reconciler.api.yaml_writer import write_documents

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
# kubectl refuses each of these pairs, which leave open who the user is or whom to trust.
_CONTRADICTIONS = (
    ("certificate-authority", "certificate-authority-data"),
    ("certificate-authority", "insecure-skip-tls-verify"),
    ("certificate-authority-data", "insecure-skip-tls-verify"),
    ("client-certificate", "client-certificate-data"),
    ("client-key", "client-key-data"),
    ("token", "username"),
    ("tokenFile", "username"),
    ("exec", "auth-provider"),
)
_LOCK_SECONDS = 2
_saving = threading.Lock()


@dataclass(frozen=True, slots=True, kw_only=True)
class Address:
    """An Address says where to find a cluster's credentials. With nothing set, that is where kubectl looks."""

    paths: str = ""
    content: bytes = field(default=b"", repr=False)
    context: str = ""


@dataclass(frozen=True, slots=True)
class Context:
    name: str
    cluster: Object = field(repr=False)
    user: Object = field(repr=False)
    user_name: str = ""
    user_file: Path | None = None  # The file that declares the user. A Secret has none.


def select(address: Address) -> Context | None:
    """Returns the context that `address` names, or None if it names none and there is no kubeconfig."""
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
    cluster = first("clusters", str(context.get("cluster", "")))
    user_name = str(context.get("user") or "")
    holder = next((file for file in files if user_name in file["users"]), None)
    # Plain HTTP carries no credentials, so kubectl does not miss the user there.
    if holder is None and (not user_name or str(cluster.get("server")).startswith("http://")):
        return Context(name, cluster, {})
    return Context(name, cluster, first("users", user_name), user_name, dig(holder, "path"))


def pem(block: Object, name: str) -> bytes:
    """Returns the content of a field that is given either as a path, or in base64 under `NAME-data`."""
    if data := block.get(f"{name}-data"):
        return base64.b64decode(data)
    return Path(block[name]).read_bytes() if block.get(name) else b""


def refuse_contradictions(context: Context) -> None:
    given = {key for key, value in (*context.cluster.items(), *context.user.items()) if value}
    subject = f"the kubeconfig's context {context.name!r}"
    for one, other in _CONTRADICTIONS:
        if one in given and other in given:
            raise UsageError(f"{subject} has both {one} and {other}, which kubectl refuses; remove one")
    if given & {"as-uid", "as-groups", "as-user-extra"} and "as" not in given:
        raise UsageError(f"{subject} impersonates no user, but has other `as-` fields; add `as`")
    provider = dig(context.user, "auth-provider", "name")
    if "auth-provider" in given and provider != "oidc":
        raise UsageError(
            f"{subject} uses the auth-provider {provider!r}, which kubectl no longer has; "
            "use an exec plugin, such as gke-gcloud-auth-plugin or kubelogin"
        )


def save_tokens(context: Context, tokens: Mapping[str, str]) -> None:
    """Stores tokens in the `auth-provider` of the context's user. Raises UsageError if it cannot.

    Like kubectl, it writes in place, which keeps the file's owner, mode, links and mounts.
    """
    path = context.user_file
    if path is None:
        raise UsageError("the kubeconfig is in a Secret; use a file that can be written, or an exec plugin")
    try:
        with _saving, _locked(path), path.open("r+b") as file:
            before = file.read()
            config = read_one(before, str(path)).value
            entries = (each for each in dig(config, "users") or [] if str(each["name"]) == context.user_name)
            stored = dig(next(entries, None), "user", "auth-provider", "config")
            if not stored or tokens.items() <= stored.items():
                return
            stored.update(tokens)
            after = write_documents([config]).encode()
            file.seek(0)
            file.write(after.ljust(len(before), b"\n"))  # No reader finds the end of the old text.
            file.truncate(len(after))
            os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or path}: {error.strerror}") from None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds the lock that kubectl takes to change a kubeconfig."""
    lock = path.with_name(f"{path.name}.lock")
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            lock.touch(exist_ok=False)
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    try:
        yield
    finally:
        lock.unlink()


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
    """Reads a file once for each `version` of it, because thousands of clusters may share one."""
    file = _index(path.read_bytes(), str(path))
    for block in (*file["clusters"].values(), *file["users"].values()):
        block.update({key: str(path.parent / block[key]) for key in _PATH_FIELDS if block.get(key)})
        if os.sep in (command := dig(block, "exec", "command") or ""):
            block["exec"]["command"] = str(path.parent / command)
    return file | {"path": path}


def _index(content: bytes, name: str) -> Object:
    """Returns a kubeconfig's clusters, users and contexts by name, and its current context."""
    config = read_one(content, name).value or {}
    try:
        index: Object = {
            section: {str(entry["name"]): dict(entry.get(key) or {}) for entry in config.get(section) or []}
            for section, key in _SECTIONS.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(f"{name} is not a kubeconfig; check it with `kubectl config view`") from None
    for section, key in _SECTIONS.items():
        names = Counter(str(entry["name"]) for entry in config.get(section) or [])
        if repeated := [each for each, count in names.items() if count > 1]:
            raise UsageError(f"{name} has more than one {key} named {repeated[0]!r}; remove or rename one")
    return index | {"current": str(config.get("current-context") or "")}
