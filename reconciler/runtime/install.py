"""Installs outside programs from conda-forge into the user's cache."""

import asyncio
import fcntl
import logging
from collections.abc import Iterable
from pathlib import Path

from reconciler.api.errors import TransientError, UsageError
from reconciler.runtime.programs import cache_dir, tools_prefix

log = logging.getLogger(__name__)

_PACKAGES = {
    "etcd": "etcd 3.*",
    "helm": "kubernetes-helm 4.*",
    "kube-apiserver": "kubernetes-server 1.34.*",
    "kube-controller-manager": "kubernetes-server 1.34.*",
    "kubectl": "kubernetes-client 1.34.*",
    "kustomize": "kustomize 5.*",
    "sops": "go-sops 3.*",
}


def install_renderers() -> Path:
    return install(["helm", "kustomize", "sops"])


def install_control_plane() -> Path:
    return install(["etcd", "kube-apiserver", "kube-controller-manager", "kubectl"])


def install(names: Iterable[str]) -> Path:
    """Makes sure that the named programs are installed, and returns the folder that holds them."""
    wanted = set(names)
    if unknown := sorted(wanted - _PACKAGES.keys()):
        raise UsageError(f"cannot install {', '.join(unknown)}; choose from {', '.join(_PACKAGES)}")
    if not wanted <= _installed():
        tools_prefix().mkdir(parents=True, exist_ok=True)
        with (cache_dir() / "tools.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _add(wanted)
    return tools_prefix() / "bin"


def _receipt() -> Path:
    """Lists the packages whose installation finished: a program's file appears before that."""
    return tools_prefix() / "receipt"


def _installed() -> set[str]:
    packages = _receipt().read_text().splitlines() if _receipt().exists() else []
    programs = tools_prefix() / "bin"
    return {name for name, package in _PACKAGES.items() if package in packages and (programs / name).exists()}


def _add(wanted: set[str]) -> None:
    present = _installed()
    if not (missing := wanted - present):
        return  # Another process did it while we waited for the lock.
    log.info("installing %s into %s", ", ".join(sorted(missing)), tools_prefix())
    # An installation removes whatever it is not asked for, so ask again for what is there.
    packages = sorted({_PACKAGES[name] for name in wanted | present})
    asyncio.run(link(packages, tools_prefix(), afresh={_PACKAGES[name].split()[0] for name in missing}))
    _receipt().write_text("\n".join(packages))


async def link(packages: list[str], prefix: Path, afresh: set[str]) -> None:
    """Makes `prefix` hold exactly these packages. Those named in `afresh` are written again if present."""
    try:
        import rattler
    except ImportError:
        raise UsageError(
            "installing programs needs py-rattler; run `pip install py-rattler`, "
            "or `pip install '.[sandbox]'` in a checkout"
        ) from None
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=cache_dir() / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            target_prefix=prefix,
            cache_dir=cache_dir() / "packages",
            reinstall_packages=afresh,
            show_progress=False,
        )
    except Exception as error:  # rattler's errors share no other base class.
        raise TransientError(f"could not install {', '.join(packages)} from conda-forge: {error}") from error
