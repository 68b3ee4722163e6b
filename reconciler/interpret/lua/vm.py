"""Runs scripts in Lua 5.1 as gopher-lua would, which is what Karmada and Argo CD use.

Text crosses as Latin-1, one character a byte, because a script may cut a UTF-8 character in two.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lupa import lua51

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.interpret import pods, quantities
from reconciler.interpret.results import restore_empties

_TOKEN = re.compile(
    r"""(?P<comment>--(?:\[(?P<a>=*)\[.*?\](?P=a)\]|[^\n]*))
    | \[(?P<b>=*)\[.*?\](?P=b)\] | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \w+ | :: | [=~<>]= | \S""",
    re.VERBOSE | re.DOTALL,
)
_BLOCK_OPENERS = ("if", "do", "function", "for", "while", "repeat")
_LOOPS = ("for", "while", "repeat")


def syntax_error(source: str) -> str | None:
    """Returns why a script does not compile, if so. Nothing is run, so this is safe in any process."""
    try:
        lua51.LuaRuntime().execute("assert(loadstring(..., '=script'))", translate(source))
    except (ValueError, lua51.LuaError) as error:
        first_line = str(error).partition("\n")[0]
        return first_line[max(first_line.find("script:"), 0) :]
    return None


class LuaVM:
    """Owns one Lua state with bounded memory. No call leaves anything behind for the next."""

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
        """Calls a function of the script, and returns two results. Raises ValueError.

        Without a function, the script itself is run, with its argument in `obj`. `nulls` says that the
        arguments may hold null.
        """
        if source not in self._translated:
            self._translated[source] = translate(source)
        given = [_compact(argument) for argument in arguments] if nulls else arguments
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


def _compact(value: Json) -> Json:
    """Removes null from lists, where it would leave a hole at which `ipairs` stops."""
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items()}
    return [_compact(item) for item in value if item is not None] if isinstance(value, list) else value


def _from_lua(value: Any, depth: int = 0) -> Json:
    """Converts a Lua value to JSON data. An empty table becomes a map."""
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


def translate(source: str) -> str:
    """Rewrites gopher-lua as a chunk of Lua 5.1 that takes sandbox.lua's `ordered`. Raises ValueError.

    gopher-lua has `goto`, and its `pairs` follows the order of insertion. Karmada's and Argo CD's own scripts
    use both. Every line keeps its number.
    """
    matches = [match for match in _TOKEN.finditer(source) if not match["comment"]]
    tokens = [match[0] for match in matches]
    output = tokens.copy()
    if "pairs" in tokens:
        _record_order(tokens, output)
    if "::" in tokens:
        _GotoRewriter(tokens, output).rewrite()
    pieces = ["local __ordered, __jump = ...; "]
    end = 0
    for match, text in zip(matches, output, strict=True):
        pieces += source[end : match.start()], text
        end = match.end()
    return "".join(pieces) + source[end:]


def _record_order(tokens: list[str], output: list[str]) -> None:
    """Rewrites `{a = 1}` as `(__ordered({a = 1}, {"a"}))`."""
    constructors: list[list[str]] = []
    for at, token in enumerate(tokens):
        if token == "{":
            constructors.append([])
            output[at] = "(__ordered({"
        elif token == "}" and constructors:
            output[at] = "}, {" + ",".join(constructors.pop()) + "}))"
        elif token == "=" and constructors:
            if tokens[at - 1].isidentifier():
                constructors[-1].append(f'"{tokens[at - 1]}"')
            elif tokens[at - 1] == "]" and re.fullmatch(r"[\"'].*", tokens[at - 2]):
                constructors[-1].append(tokens[at - 2])


@dataclass(slots=True)
class _Block:
    opener: str
    start: int
    awaits_do: bool = False
    # Label, or "break" -> where the first statement of this block that jumps there starts.
    exits: dict[str, int] = field(default_factory=dict)


class _GotoRewriter:
    """Puts what a forward `goto` skips in a loop that runs once, and makes the `goto` break out of it."""

    def __init__(self, tokens: list[str], output: list[str]) -> None:
        self._tokens = tokens
        self._output = output
        self._blocks = [_Block("function", 0)]

    def rewrite(self) -> None:
        for at, token in enumerate(self._tokens):
            block = self._blocks[-1]
            following = [*self._tokens[at + 1 : at + 3], "", ""]
            if token == "do" and block.awaits_do:
                block.awaits_do = False
            elif token in _BLOCK_OPENERS:
                self._blocks.append(_Block(token, at, awaits_do=token in ("for", "while")))
            elif token in ("end", "until", "else", "elseif") and len(self._blocks) > 1:
                self._close(at)
            elif token == "break":
                block.exits.setdefault("break", at)
            elif token == "goto" and following[0].isidentifier():
                block.exits.setdefault(following[0], at)
                self._output[at : at + 2] = f'do __jump = "{following[0]}" break end', ""
            elif token == "::" and following[1] == "::" and self._output[at]:
                self._output[at : at + 3] = self._label(block, following[0]), "", ""
        if self._blocks[0].exits.keys() - {"break"}:
            raise ValueError("a goto has no label after it, and only forward jumps are supported")

    def _close(self, at: int) -> None:
        block = self._blocks.pop()
        if block.opener in _LOOPS:
            block.exits.pop("break", None)
        if block.exits and block.opener in ("function", "repeat"):
            raise ValueError("a goto jumps backwards or out of a repeat loop, which is not supported")
        if block.exits and block.opener in _LOOPS:
            self._output[at] += " if __jump then break end"
        for label in block.exits:
            self._blocks[-1].exits.setdefault(label, block.start)
        if self._tokens[at] in ("else", "elseif"):
            self._blocks.append(_Block(block.opener, block.start))

    def _label(self, block: _Block, label: str) -> str:
        start = block.exits.pop(label, None)
        if start is None:
            return ""
        self._output[start] = "repeat " + self._output[start]
        block.exits = {other: min(first, start) for other, first in block.exits.items()}
        onward = "else break" if block.exits else ""
        return f' __jump = "{label}" until true if __jump == "{label}" then __jump = nil {onward} end'
