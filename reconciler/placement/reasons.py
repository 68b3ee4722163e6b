"""Puts into words what `targets` and `options` decided: why a cluster gets a bundle, and who set each value."""

from collections.abc import Iterator, Sequence

from reconciler.api.config import GitRepo, Ref
from reconciler.api.data import Json, Object
from reconciler.api.diff import path_to
from reconciler.api.fleet import Bundle, Customization, Options
from reconciler.api.secrecy import Secrecy
from reconciler.api.selectors import Criteria, Selector
from reconciler.placement.targets import DEFAULT_TARGETS, Workspace, follows_repo
from reconciler.placement.tenancy import labels_of

# Values may be passwords or decrypted text, and a URL may hold a token.
_UNSHOWN = ("helm.values.", "helm.values[", "helm.templateValues", "helm.repo", "helm.chart")


def targeting(bundle: Bundle, repo: GitRepo, workspace: Workspace, cluster: Ref) -> Iterator[str]:
    """Yields a sentence for each target or customization that decides whether the cluster gets the bundle."""
    spec = bundle.spec
    entries = _entries(bundle)
    if follows_repo(spec, repo.spec):
        yield from _matches(f"GitRepo {repo.name}'s targets", repo.spec.targets, workspace, cluster)
    if spec.override_targets is not None:
        overrides = spec.override_targets or [customization for _, customization in entries]
        yield from _matches("overrideTargets", overrides, workspace, cluster)
    if not workspace.reached(frozenset([cluster]), labels_of(bundle.name, spec, repo)):
        yield f"no BundleNamespaceMapping opens workspace {cluster[0]} to this bundle"
    first = ""
    for title, customization in entries:
        if cluster not in workspace.matching(customization):
            yield f"{title} does not match: {_mismatch(customization, workspace, cluster)}"
        elif first and spec.target_customization_mode == "FirstMatch":
            yield f"{title} matches too, but only the first match counts, which is {first}"
        else:
            first = title
            yield f"{title} matches" + (", and says doNotDeploy" if customization.do_not_deploy else "")


def _entries(bundle: Bundle) -> list[tuple[str, Customization]]:
    lists = ("targets", bundle.spec.targets), ("targetCustomizations", bundle.spec.target_customizations)
    return [(_title(key, index, each), each) for key, listed in lists for index, each in enumerate(listed)]


def _title(key: str, index: int, criteria: Criteria) -> str:
    return f"{key}[{index}]" + (f" ({criteria.name})" if criteria.name else "")


def _matches(key: str, listed: Sequence[Criteria], workspace: Workspace, cluster: Ref) -> Iterator[str]:
    titled = [(_title(key, index, each), each) for index, each in enumerate(listed)]
    titled = titled or [(f"{key}, being empty, means group default, which", DEFAULT_TARGETS[0])]
    if matched := [title for title, criteria in titled if cluster in workspace.matching(criteria)]:
        yield f"{matched[0]} matches"
    else:
        yield from (f"{title} does not match: {_mismatch(c, workspace, cluster)}" for title, c in titled)


def _mismatch(criteria: Criteria, workspace: Workspace, cluster: Ref) -> str:
    if criteria.blank:
        return "it has no criterion"
    name_only = Criteria(cluster_name=criteria.cluster_name)
    if criteria.cluster_name and cluster not in workspace.matching(name_only):
        return f"it is for cluster {criteria.cluster_name}"
    if unmet := criteria.cluster_selector and _unmet(criteria.cluster_selector, workspace, cluster):
        return unmet
    if criteria.cluster_group_selector:
        return "the cluster is in no group that it selects"
    return f"the cluster is not in group {criteria.cluster_group}"


def _unmet(selector: Selector, workspace: Workspace, cluster: Ref) -> str:
    labels = workspace.clusters[cluster].metadata.labels
    wanted = [
        (key, f"{key}={value}") for key, value in selector.match_labels.items() if labels.get(key) != value
    ]
    wanted += [
        (each.key, f"{each.key} {each.operator} {','.join(each.values)}".strip())
        for each in selector.match_expressions
        if not each.matches(labels)
    ]
    return "; ".join(
        f"it needs {need}, and the cluster has "
        + (f"{key}={labels[key]}" if key in labels else f"no label {key}")
        for key, need in wanted
    )


def provenance(
    bundle: Bundle, applied: Sequence[Customization], final: Options, repo: GitRepo
) -> list[Object]:
    """Returns each option and Helm value that is set, with the block that sets it."""
    titles = {id(customization): title for title, customization in _entries(bundle)}
    blocks = [(bundle.options_path, bundle.spec), *((titles[id(each)], each) for each in applied)]
    layers = [(title, dict(_leaves(_dump(block, exclude_unset=True)))) for title, block in blocks]
    found = []
    for path, value in _leaves(_dump(final, exclude_defaults=True)):
        setters = [title for title, leaves in layers if path in leaves and leaves[path] == value][-1:]
        if not setters and isinstance(value, list):  # Lists of options add up.
            setters = [title for title, leaves in layers if leaves.get(path)]
        shown = {} if path.startswith(_UNSHOWN) else {"value": value}
        found.append({"path": path, "setBy": " and ".join(setters) or f"GitRepo {repo.name}", **shown})
    return found


def _dump(block: Options, *, exclude_unset: bool = False, exclude_defaults: bool = False) -> Object:
    return block.model_dump(
        by_alias=True,
        include=set(Options.model_fields),
        exclude_unset=exclude_unset,
        exclude_defaults=exclude_defaults,
    )


def _leaves(block: Object, path: str = "") -> Iterator[tuple[str, Json]]:
    secrecy = Secrecy()
    secrecy.hide_unknown()
    names = secrecy.keys((), block) if f"{path}.".startswith(_UNSHOWN) else {}
    for key, value in sorted(block.items()):
        below = path_to(path, names.get(key, key))
        if isinstance(value, dict):
            yield from _leaves(value, below)
        else:
            yield below, value
