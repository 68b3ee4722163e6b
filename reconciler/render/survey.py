"""Sorts a plain folder into its own manifests and the things in it that must be left whole."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, field

from reconciler.api.errors import InputError
from reconciler.render.folders import CHART_FILE, FLEET_FILES, KUSTOMIZATION_FILES, Folder, Walker
from reconciler.render.reads import join


def has_manifest_name(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml", ".json")) and name not in FLEET_FILES


@dataclass(slots=True)
class Survey:
    files: dict[str, str] = field(default_factory=dict)  # Path -> id.
    charts: list[str] = field(default_factory=list)
    kustomizations: list[str] = field(default_factory=list)
    has_bundles: bool = False


def survey(walker: Walker, root: Folder, skip: Collection[str] = ()) -> Survey:
    found = Survey()
    overlays = join(root.path, "overlays") + "/"

    def enter(folder: Folder) -> bool:
        listing = walker.reads.tree.listing(folder.real) if folder.rules else folder.entries
        if any(name in listing for name in FLEET_FILES):  # Ignoring that file does not undo a bundle.
            found.has_bundles = True
            if folder.parent and folder.real != posixpath.join(folder.parent.real, _name(folder)):
                problem, remedy = "a link to a bundle is not followed", "name it in `paths` or --path"
                walker.warnings.append(str(InputError(folder.path, None, problem, remedy=remedy)))
        elif folder.holds(CHART_FILE):
            found.charts.append(folder.path)
        elif folder.holds(*KUSTOMIZATION_FILES):
            found.kustomizations.append(folder.path)
        else:
            return True
        return False

    files = walker.files(root, wanted=has_manifest_name, enter=enter, skip=skip)
    found.files = {path: id for path, id in files if not path.startswith(overlays)}
    return found


def _name(folder: Folder) -> str:
    return posixpath.basename(folder.path)


def undeployed(folders: list[str], what: str, key: str) -> InputError:
    shown = ", ".join(folders[:5]) + (", ..." if len(folders) > 5 else "")
    remedy = (
        f"choose one with `--path {folders[-1]}` or `paths`, give it a fleet.yaml, name it in {key}, "
        "or list it in .fleetignore"
    )
    return InputError(shown, None, f"the files of a {what} are not applied one by one", remedy=remedy)
