"""Installs outside programs into the user's cache, each set of them in a folder of its own."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from reconciler.api.errors import TransientError, UsageError

log = logging.getLogger(__name__)

# Each program, with the conda-forge package that holds it.
RENDERERS = {"helm": "kubernetes-helm 4.*", "kustomize": "kustomize 5.*", "sops": "go-sops 3.*"}


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reconciler"
    return Path(os.environ.get("RECONCILER_CACHE_DIR") or default)


def tools_prefix() -> Path:
    """Returns the folder in whose `bin` `reconciler tools install` puts programs."""
    return cache_dir() / "tools"


def install_renderers() -> Path:
    return install_from_conda(tools_prefix(), RENDERERS)


def install_from_conda(prefix: Path, programs: Mapping[str, str]) -> Path:
    """Makes sure that `prefix` has the programs, each given with its package. Returns their folder."""
    files = {f"bin/{name}": package for name, package in programs.items()}
    install_once(prefix, files, lambda packages: asyncio.run(_link(packages, prefix)))
    return prefix / "bin"


def install_once(prefix: Path, files: Mapping[str, str], unpack: Callable[[list[str]], None]) -> None:
    """Calls `unpack` with the packages of `files`, unless this or another process has installed them all."""
    packages = sorted(set(files.values()))
    receipt = prefix / "receipt"  # It is written last. A program's own file appears before it is whole.

    def is_installed() -> bool:
        finished = receipt.read_text().splitlines() if receipt.exists() else []
        return all(package in finished and (prefix / file).exists() for file, package in files.items())

    if is_installed():
        return
    prefix.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed():
            log.info("installing %s into %s", ", ".join(packages), prefix)
            receipt.unlink(missing_ok=True)
            unpack(packages)
            receipt.write_text("\n".join(packages))


async def _link(packages: list[str], prefix: Path) -> None:
    """Makes `prefix` hold exactly these packages and what they need."""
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
            reinstall_packages={package.split()[0] for package in packages},  # One may have lost a file.
            show_progress=False,
        )
    except Exception as error:  # rattler's errors share no other base class.
        raise TransientError(f"could not install {', '.join(packages)} from conda-forge: {error}") from error
