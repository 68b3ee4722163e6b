"""`reconciler interpret`: tries interpreters on objects from a file, with no cluster."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from reconciler.api.data import Json, Object, encode
from reconciler.api.errors import InputError, InputErrors, UsageError
from reconciler.api.yaml_reader import read_documents
from reconciler.interpret.interpreters import Interpreters, load_interpreters, read_file
from reconciler.interpret.operations import InterpreterError


def run(operation: str, file: Path, interpreters: Sequence[Path]) -> int:
    """Prints a line for each document, and returns 1 if any is an error. Raises UsageError for a bad file."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else read_file(file)
        documents = read_documents(data, str(file))
        loaded = load_interpreters(interpreters)
    except (InputError, InputErrors) as error:
        raise UsageError(str(error)) from None
    failed = False
    with contextlib.closing(loaded):
        for document in documents:
            try:
                answer = _answer(loaded, operation, document.value)
            except InterpreterError as error:
                answer = {"error": str(error)}
                failed = True
            print(encode(answer).decode(), flush=True)
    return int(failed)


def _answer(interpreters: Interpreters, operation: str, document: Json) -> Object:
    wrapped = isinstance(document, dict) and "object" in document and "kind" not in document
    case = document if wrapped else {"object": document}
    obj = case["object"]
    if not isinstance(obj, dict) or not all(isinstance(obj.get(key), str) for key in ("apiVersion", "kind")):
        raise InterpreterError("give an object with apiVersion and kind, alone or under `object`")
    enabled = interpreters.has(obj["apiVersion"], obj["kind"], operation)
    return {"enabled": enabled, "result": _result(interpreters, operation, obj, case)}


def _result(interpreters: Interpreters, operation: str, obj: Object, case: Object) -> Json:
    match operation:
        case "health":
            return interpreters.health(obj)._asdict()
        case "replicas":
            return interpreters.replicas(obj)._asdict()
        case "revise":
            return interpreters.revise(obj, _needed(case, "replicas", int, "the new count"))
        case "retain":
            return interpreters.retain(obj, _needed(case, "observed", dict, "the live object"))
        case "holdsData":
            return interpreters.holds_data(obj)
        case "aggregate":
            return interpreters.aggregate(obj, case.get("statusItems"))
    return getattr(interpreters, operation)(obj)


def _needed(case: Object, key: str, kind: type, meaning: str) -> Json:
    if type(case.get(key)) is not kind:
        raise InterpreterError(f"give the object under `object`, and {meaning} under `{key}`")
    return case[key]
