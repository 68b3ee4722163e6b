"""Relates a SOURCE that is a folder of a clone to the repository that it was cloned from."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.config import deployed_folders
from reconciler.config.inputs import Inputs
from reconciler.render.folders import join
from reconciler.sources import urls
from reconciler.sources.git.checkout import Checkout


@dataclass(frozen=True, slots=True)
class Clone:
    """A checkout, and the part of it that a command was pointed at."""

    checkout: Checkout
    folder: str  # The SOURCE, relative to the root.
    paths: tuple[str, ...]  # The SOURCE joined with each `--path`. It is empty for the whole checkout.

    @classmethod
    def of(cls, inputs: Inputs) -> "Clone | None":
        checkout = Checkout.around(inputs.source) if inputs.source else None
        source = urls.absolute(inputs.source)
        if checkout is None or not Path(source).is_dir():
            return None
        folder = join("", checkout.within(source) or "")
        # A home directory may be a checkout, and then holds projects that have nothing to do with it.
        if folder and not checkout.tracks(folder.split(posixpath.sep)[0]):
            return None
        paths = tuple(join(folder, path) for path in inputs.paths or [""])
        return cls(checkout, folder, paths if all(paths) else ())


def named_as_deployed(inputs: Inputs) -> Inputs:
    """Returns inputs under which a clone's bundles have the names that they get from its remote's URL.

    A folder stays a repository of its own if it has a `--name`, has no remote, or was deployed as it is.
    """
    clone = Clone.of(inputs)
    if clone is None or inputs.name or deployed_folders.was_deployed(inputs.state_dir, inputs.source):
        return inputs
    root = str(clone.checkout.root)
    if deployed_folders.was_deployed(inputs.state_dir, root):
        return replace(inputs, source=root, paths=clone.paths)
    if remotes := clone.checkout.remotes:
        return replace(inputs, source=root, paths=clone.paths, name=urls.default_name(remotes[0]))
    return inputs
