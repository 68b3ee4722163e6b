"""Merges `valuesInline` with a values file as kustomize does, which is not how helm merges.

kustomize treats one side as a strategic merge patch to the other. So a null removes a key from the merged file,
which brings the chart's default back, and `$patch` has its usual meaning. It also reads the file as YAML 1.2.
"""

import re
from typing import NamedTuple

import yaml

from reconciler.api.data import Json, Object
from reconciler.api.errors import InputError
from reconciler.api.kinds import BUILT_IN_GROUPS, group_of
from reconciler.api.secrecy import HIDDEN_KEY, is_name
from reconciler.api.yaml_reader import decode, read_documents
from reconciler.api.yaml_scalars import resolve

_TEXT_TAG = "tag:yaml.org,2002:str"
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?: (\d\d:\d\d:\d\d))?")
_DIRECTIVE = "$patch"
_ABSENT = object()

_Keys = tuple[str, ...]


class Merged(NamedTuple):
    values: Object
    warnings: list[str]


def merge_values(data: bytes, path: str, inline: Object, *, inline_wins: bool) -> Merged:
    """Merges the values file `data` with `inline`. Raises InputError."""
    file = _ValuesFile(data, path, keeps_blanks=not inline_wins)
    below, above = (file.values, inline) if inline_wins else (inline, file.values)
    merged = _merge(below, above, (), path)
    values = {} if merged is _ABSENT else merged
    warnings = []
    for keys, line in file.aliases:
        _remove(values, keys)
        problem = "kustomize drops a key whose value is an alias when it merges valuesInline"
        remedy = "write the value out, or list the file under additionalValuesFiles"
        warnings.append(str(InputError(path, line, problem, remedy=remedy)))
    return Merged(values, warnings)


def _merge(below: Json, above: Json, keys: _Keys, path: str) -> Json:
    if above is None:
        return _ABSENT
    if above is _ABSENT:
        return below
    if below is not None and below is not _ABSENT and _shape(below) != _shape(above):
        problem = f"{_named(keys)} is {_shape(below)} on one side of the merge with valuesInline, and"
        problem += f" {_shape(above)} on the other"
        raise InputError(path, None, problem, remedy="make the two alike, or use additionalValuesFiles")
    if not isinstance(above, dict):
        return above
    directive = above.get(_DIRECTIVE, "merge")
    if directive not in ("merge", "replace", "delete"):
        problem = f"{_DIRECTIVE} in {_named(keys)} has an unknown value"
        raise InputError(path, None, problem, remedy="use merge, replace or delete")
    if directive == "delete":
        return _ABSENT
    merged = dict(below) if isinstance(below, dict) and directive == "merge" else {}
    _refuse_merged_manifest(merged, above, keys, path)
    for key, value in above.items():
        if key != _DIRECTIVE:
            merged[key] = _merge(merged.get(key, _ABSENT), value, (*keys, key), path)
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def _shape(value: Json) -> str:
    return "a map" if isinstance(value, dict) else "a list" if isinstance(value, list) else "a single value"


def _named(keys: _Keys) -> str:
    return ".".join(key if is_name(key) else HIDDEN_KEY for key in keys) or "the top level"


def _refuse_merged_manifest(below: Object, above: Object, keys: _Keys, path: str) -> None:
    """Raises if both sides set one list within a built-in object, which kustomize may merge item by item."""
    version, kind = (below.get(key) or above.get(key) for key in ("apiVersion", "kind"))
    is_built_in = kind and isinstance(version, str) and group_of(version) in BUILT_IN_GROUPS
    if is_built_in and _share_a_list(below, above):
        problem = f"{_named(keys)} is a Kubernetes object with a list that valuesInline sets too"
        raise InputError(path, None, problem, remedy="set that list in one place")


def _share_a_list(below: Json, above: Json) -> bool:
    if isinstance(below, dict) and isinstance(above, dict):
        return any(_share_a_list(below[key], above[key]) for key in below.keys() & above.keys())
    return isinstance(below, list) and isinstance(above, list)


def _remove(values: Json, keys: _Keys) -> None:
    for key in keys[:-1]:
        values = values.get(key) if isinstance(values, dict) else None
    if isinstance(values, dict):
        values.pop(keys[-1], None)


class _ValuesFile:
    """Holds the first document of a values file, as kustomize's merge sees it. The constructor does all the work."""

    def __init__(self, data: bytes, path: str, *, keeps_blanks: bool) -> None:
        self.values: Object = {}
        self.aliases: list[tuple[_Keys, int]] = []  # Each key that was left out, with its line.
        self._keeps_blanks = keeps_blanks
        self._seen: set[yaml.Node] = set()
        documents = read_documents(data, path)  # This enforces the limits, which composing does not.
        if not documents:
            return
        try:
            nodes = yaml.compose_all(decode(data, path), Loader=yaml.CSafeLoader)
            root = next(node for node in nodes if isinstance(node, yaml.MappingNode))
        except (yaml.YAMLError, StopIteration):
            problem = "kustomize cannot merge this file with valuesInline"
            raise documents[0].error((), problem, remedy="list it under additionalValuesFiles") from None
        self._adjust(root, ())
        self.values = read_documents(yaml.serialize(root, Dumper=yaml.CSafeDumper).encode(), path)[0].value

    def _adjust(self, node: yaml.Node, keys: _Keys | None) -> None:
        """Rewrites a node so that our reader gives what kustomize's does. Within a list `keys` is None."""
        if node in self._seen:
            return
        self._seen.add(node)
        if isinstance(node, yaml.ScalarNode):
            _retype(node)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._adjust(item, None)
        else:
            node.value = [(key, value) for key, value in node.value if self._adjust_pair(key, value, keys)]

    def _adjust_pair(self, key: yaml.Node, value: yaml.Node, keys: _Keys | None) -> bool:
        """Adjusts one entry of a map, and returns whether it stays. The merge does not look into lists."""
        self._adjust(key, None)
        if keys is None:
            self._adjust(value, None)
            return True
        keys = (*keys, str(key.value))
        if value in self._seen:
            self.aliases.append((keys, key.start_mark.line + 1))
            return False
        self._adjust(value, keys)
        is_blank = isinstance(value, yaml.ScalarNode) and not (value.value or value.style)
        return self._keeps_blanks or not is_blank


def _retype(node: yaml.ScalarNode) -> None:
    """Makes text of `yes`, `off` and the like, and writes a date as Go prints one."""
    if node.style:
        return
    time = _TIME.fullmatch(node.value) if node.tag != _TEXT_TAG else None
    if time:
        node.value = f"{time[1]}T{time[2] or '00:00:00'}Z"
    if time or (isinstance(resolve(node.value), bool) and node.value.lower() not in ("true", "false")):
        node.tag = _TEXT_TAG
        node.style = '"'
