"""One Lua state, and the conversion of values to and from it.

Text crosses as Latin-1, one character a byte, because a script may cut a UTF-8 character in two.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lupa import lua51

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.interpret import pods, quantities
from reconciler.interpret.empties import restore_empties
from reconciler.interpret.lua.dialect import translate


def syntax_error(source: str) -> str | None:
    """Compiles without running, so it is safe in any process."""
    try:
        lua51.LuaRuntime().execute("assert(loadstring(..., '=script'))", translate(source))
    except (ValueError, lua51.LuaError) as error:
        first_line = str(error).partition("\n")[0]
        return first_line[max(first_line.find("script:"), 0) :]
    return None


class Machine:
    def __init__(self) -> None:
        self._lua = lua51.LuaRuntime(
            encoding="latin-1",
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_deny,
            max_memory=limits.SCRIPT_MEMORY_BYTES,
        )
        sandbox = Path(__file__).with_name("sandbox.lua").read_text()
        self._run = self._lua.execute(sandbox, self._call_kube, self._to_lua(list(_KUBE)))
        self._translated: dict[str, str] = {}

    def run(self, source: str, function: str | None, arguments: list[Json], *, nulls: bool) -> list[Json]:
        """Two results. Raises ValueError. Without a function, the script itself is given `obj`."""
        if source not in self._translated:
            self._translated[source] = translate(source)
        given = [_close_up(argument) for argument in arguments] if nulls else arguments
        succeeded, *results = self._run(self._translated[source], function, self._to_lua(given), len(given))
        if not succeeded:
            raise ValueError(results[0])
        return [_from_lua(result) for result in results]

    def _to_lua(self, value: Json) -> Any:
        return self._lua.table_from(value, recursive=True) if isinstance(value, dict | list) else value

    def _call_kube(self, name: str, *arguments: Any) -> tuple[bool, Any]:
        try:
            return True, self._to_lua(_KUBE[name](*(restore_empties(_from_lua(each)) for each in arguments)))
        except ValueError as error:
            return False, str(error)
        except (TypeError, AttributeError):
            return False, "its arguments are of the wrong number or shape"


def _deny(*_: object) -> str:
    raise AttributeError("scripts cannot reach Python")


def _close_up(value: Json) -> Json:
    """A null in a list would leave a hole, at which `ipairs` stops."""
    if isinstance(value, dict):
        return {key: _close_up(item) for key, item in value.items()}
    return [_close_up(item) for item in value if item is not None] if isinstance(value, list) else value


def _from_lua(value: Any, depth: int = 0) -> Json:
    """An empty table comes out as a map."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("the result holds NaN or an infinity")
    if value is None or isinstance(value, str | int | float):
        return value
    if lua51.lua_type(value) != "table":
        raise ValueError(f"the result holds a {lua51.lua_type(value)}")
    if depth > limits.NESTING:
        raise ValueError("the result holds a table that contains itself")
    table = {key: _from_lua(item, depth + 1) for key, item in value.items()}
    if all(isinstance(key, str) for key in table):
        return table
    if table.keys() != set(positions := range(1, len(table) + 1)):
        raise ValueError("the result holds a table that is neither a list nor a map")
    return [table[position] for position in positions]


def _quantity_text(given: Json) -> str:
    if given is not None and not isinstance(given, str):
        raise ValueError("a quantity should be a string")
    return given or "0"


def _quantity_value(given: Json) -> float:
    value = quantities.parse(_quantity_text(given)).value
    if value < 0:
        raise ValueError("a quantity is negative")
    return float(value)


def _pod_dependencies(template: Json, namespace: str | None) -> Json:
    return pods.dependencies(template.get("spec", {}), namespace or "default") or None


_KUBE: dict[str, Callable[..., Json]] = {
    "resourceAdd": lambda *terms: quantities.add(map(_quantity_text, terms)),
    "getResourceQuantity": _quantity_value,
    "accuratePodRequirements": lambda template: pods.requirements(template.get("spec", {})),
    "getPodDependencies": _pod_dependencies,
}
