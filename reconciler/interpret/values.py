"""The kinds of value in an Interpreter document. Each is compiled as the document is read."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import PlainValidator

from reconciler.api.data import Json, Object
from reconciler.interpret import cel
from reconciler.interpret.errors import InterpreterError
from reconciler.interpret.paths import FieldPath, field_path

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")


def _path(text: Json) -> FieldPath:
    path = field_path(text) if isinstance(text, str) else None
    if path is None:
        raise ValueError("should be a field path such as spec.replicas or metadata.labels['a/b']")
    return path


def _field(text: Json) -> FieldPath:
    path = _path(text)
    if not isinstance(path.steps[-1], str):
        raise ValueError("should end in the name of a field")
    return path


def _expression(text: Json) -> Callable[[Object], Json]:
    """Reading a field that is absent gives None, so that rules need no `has()`."""
    try:
        program = cel.program(text if isinstance(text, str) else str(text).lower())
    except ValueError as error:
        raise ValueError(f"should be CEL ({error})") from None

    def evaluate(obj: Object) -> Json:
        try:
            return program(obj)
        except InterpreterError as error:
            if str(error).startswith("Key not found"):
                return None
            raise

    return evaluate


def _values(text: Json) -> Callable[[Object], list[Json]]:
    """A path gives all that it reaches, and an expression its result or the items of its list."""
    if isinstance(text, str) and (path := field_path(text)):
        return path.find
    if type(text) is int:
        return lambda _: [text]
    evaluate = _expression(text)

    def values(obj: Object) -> list[Json]:
        result = evaluate(obj)
        return result if isinstance(result, list) else [] if result is None else [result]

    return values


def _template(text: Json) -> Callable[[Object], str]:
    parts = _PLACEHOLDER.split(str(text))
    if not all(map(field_path, parts[1::2])):
        raise ValueError("should have only field paths between { and }")
    paths = {part: _path(part) for part in parts[1::2]}

    def fill(obj: Object) -> str:
        filled = (
            ", ".join(map(str, paths[part].find(obj))) if at % 2 else part for at, part in enumerate(parts)
        )
        return "".join(filled)

    return fill


Readable = Annotated[FieldPath, PlainValidator(_path)]
Writable = Annotated[FieldPath, PlainValidator(_field)]
Expression = Annotated[Callable[[Object], Json], PlainValidator(_expression)]
Values = Annotated[Callable[[Object], list[Json]], PlainValidator(_values)]
Template = Annotated[Callable[[Object], str], PlainValidator(_template)]
