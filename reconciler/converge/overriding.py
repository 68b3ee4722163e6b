"""Applies a manifest's overrides, given the live object."""

from collections.abc import Sequence

from reconciler.api.annotations import Override, Step, Where, assign
from reconciler.api.data import Json, Object
from reconciler.converge import fields
from reconciler.interpret.cel import override_expression


def apply_overrides(
    desired: Object, overrides: Sequence[Override], live: Object | None, manager: str
) -> None:
    owned = fields.owned_by(live, manager) if live else {}
    for override in overrides:
        facts = (live or {}, _is_owned(owned, live, override.path))
        if override.condition and override_expression(override.condition)(*facts) is not True:
            continue
        if not override.value_expression:
            assign(desired, override.path, override.value)
        elif live and (value := override_expression(override.value_expression)(*facts)) is not None:
            assign(desired, override.path, value)


def _is_owned(owned: Object, node: Json, path: Sequence[Step]) -> bool:
    if not path:
        return True
    step, rest = path[0], path[1:]
    if isinstance(step, str):
        below, child = owned.get(f"f:{step}"), node.get(step) if isinstance(node, dict) else None
        return below is not None and (not below or _is_owned(below, child, rest))
    for index, item in enumerate(node if isinstance(node, list) else []):
        if not isinstance(item, dict):
            continue
        if index == step or (
            isinstance(step, Where) and (not step.field or item.get(step.field) == step.value)
        ):
            keys = (key for key in owned if key[0] == "k" and fields.list_key(key).items() <= item.items())
            if any(_is_owned(owned[key], item, rest) for key in keys):
                return True
    return False
