"""Reads YAML and JSON as kubectl does, within the limits.

Values are built straight from libyaml's events. PyYAML's own constructor types scalars differently
(dates, `y`, `1e3`, `12:30`), shares aliased objects, and is four times as slow.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
import yaml

from reconciler.api import limits, quota
from reconciler.api.data import Json, Object, dig
from reconciler.api.errors import InputError
from reconciler.api.placeholders import refuse_placeholder
from reconciler.api.scalars import key_text, number, plain, resolve, tagged
from reconciler.api.yaml_positions import locate
from reconciler.api.yaml_separators import RepeatedKey, find_lost_manifest

Path = Sequence[str | int]

_MERGE_TAG = "tag:yaml.org,2002:merge"
_GUARD, _GUARD_AS_READ = r"\uFDD0", "\ufdd0"
_UNFINISHED = object()
_VALUES_PER_CHARGE = 1000
_JSON_START = re.compile(r"\s*\{")
_BLANKS = re.compile(r"\s*")
_MISTYPED_SEPARATOR = re.compile(r"(?!---\s*$)\s*+(-{2,}+|[\u2013\u2014]-*+)\s*+")


@dataclass(frozen=True, slots=True)
class Document:
    value: Json = field(repr=False)
    path: str
    line: int
    text: str = field(default="", repr=False)  # The whole file, to find a key's line when one is wrong.
    repeated_keys: Sequence[RepeatedKey] = field(default=(), repr=False, compare=False)

    def error(self, at: Path, problem: str, *, remedy: str) -> InputError:
        return InputError(self.path, self.locate(at)[0], problem, remedy=remedy)

    def locate(self, at: Path) -> tuple[int, str | None]:
        """The line of the deepest step of `at` that exists, and the scalar there as it was typed."""
        return locate(self.text, self.line, at)


def decode(data: bytes, path: str) -> str:
    if len(data) > limits.FILE_BYTES:
        problem = f"the file is larger than {limits.FILE_BYTES // limits.MIB} MiB"
        raise InputError(path, None, problem, remedy="split it")
    refuse_placeholder(data, path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(path, line, "this is not Unicode text", remedy="save the file as UTF-8") from None


def read_documents(data: bytes, path: str) -> list[Document]:
    """Every document of a file, leaving out the empty ones. `path` is only for messages."""
    text = decode(data, path).replace("\n\ufeff", "\n")  # Joining files leaves their BOMs behind.
    text = text.replace("\n---#", "\n--- #") + ("" if text.endswith("\n") else "\n")
    quota.charge("text", len(data), path)
    _refuse_merge_conflict(text, path)
    documents = _parse(text, path)
    for document in documents:
        if lost := find_lost_manifest(document.value, document.repeated_keys):
            line = lost.place if isinstance(lost.place, int) else document.locate(lost.place)[0]
            remedy = "close the first object before the second" if _JSON_START.match(text) else lost.remedy
            raise InputError(path, line, lost.problem, remedy=remedy)
    return documents


def read_one(data: bytes, path: str) -> Document:
    """The only document of a file; its value is None if the file is empty."""
    documents = read_documents(data, path)
    if len(documents) > 1:
        raise documents[1].error((), "the file holds more than one document", remedy="merge them into one")
    return documents[0] if documents else Document(None, path, 1)


def refuse_fragments(documents: Sequence[Document]) -> None:
    """In a file of manifests, a map or list that has no type is a piece that a stray `---` has cut off."""
    with_manifests = {each.path for each in documents if _type_keys(each.value) == 2}
    for document in documents:
        is_collection = isinstance(document.value, dict | list) and bool(document.value)
        if document.path in with_manifests and is_collection and not _type_keys(document.value):
            problem = "this document has no apiVersion or kind, but the file holds manifests"
            remedy = "remove the '---' above it if it belongs to a manifest, or move it to a file of its own"
            raise document.error((), problem, remedy=remedy)


def _type_keys(value: Json) -> int:
    return sum(dig(value, key) is not None for key in ("apiVersion", "kind"))


def _refuse_merge_conflict(text: str, path: str) -> None:
    """Inside a quoted string, Git's markers would be valid YAML."""
    start = ("\n" + text).find("\n<<<<<<< ")
    if start >= 0:
        line = text.count("\n", 0, start) + 1
        raise InputError(path, line, "Git has marked a merge conflict here", remedy="resolve it")


def _parse(text: str, path: str) -> list[Document]:
    try:
        documents = _read_json(text, path) if _JSON_START.match(text) else None
        return documents or _read_yaml(text, path)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InputError(path, line, "there is a control character", remedy="remove or escape it") from None
    except UnicodeDecodeError:
        raise InputError(path, None, "a tag has an invalid % escape", remedy="remove the tag") from None


def _read_yaml(text: str, path: str) -> list[Document]:
    try:
        return _Builder(text, path).read()
    except yaml.scanner.ScannerError as error:
        if "unknown escape" not in str(error.problem) or "fdd0" in text.lower() or _GUARD_AS_READ in text:
            raise
    # kubectl knows the escape \' and libyaml does not. Only the parser can tell where that pair is an escape,
    # so the backslash becomes an escaped noncharacter, which is undone whichever way it was read.
    return _Builder(text.replace("\\'", _GUARD + "'"), path, guarded=True).read()


def _read_json(text: str, path: str) -> list[Document] | None:
    """A stream of JSON objects, or None for anything else: YAML then reads it, or says what is wrong."""
    most_values = sum(map(text.count, ",[{"))
    if most_values > limits.FILE_VALUES:
        return None
    quota.charge("values", most_values, path)
    documents: list[Document] = []
    repeated: list[RepeatedKey] = []
    line = 1
    start = end = 0

    def build_map(pairs: list[tuple[str, Json]]) -> Object:
        mapping: Object = {}
        for key, item in pairs:
            if key in mapping:
                repeated.append(RepeatedKey(mapping, key, mapping[key], line))
            mapping[key] = item
        return mapping

    decoder = json.JSONDecoder(
        object_pairs_hook=build_map,
        parse_float=lambda s: number(float(s)),
        parse_int=lambda s: number(int(s)),
        parse_constant=int,
    )
    try:
        while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
            line += text.count("\n", start, blanks.end())
            start = blanks.end()
            value, end = decoder.raw_decode(text, start)
            check_nesting(value)
            if value is not None:
                documents.append(Document(value, path, line, text, tuple(repeated)))
            repeated.clear()
    except (ValueError, OverflowError, RecursionError, orjson.JSONEncodeError):
        return None
    return documents


def check_nesting(value: Json, depth: int = 0) -> bytes:
    """Encodes `value`, failing if it would be too deep when placed at `depth`."""
    for _ in range(254 - limits.NESTING + depth):  # orjson refuses 255 levels.
        value = [value]
    return orjson.dumps(value)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: str) -> InputError:
    line = error.problem_mark.line if error.problem_mark else 0
    lines = text.split("\n", line + 1)
    found = lines[line] if line < len(lines) else ""
    remedy = "check the indentation and quoting here and just above"
    if any(_MISTYPED_SEPARATOR.fullmatch(near) for near in lines[max(0, line - 1) : line + 1]):
        remedy = "write the separator here or just above as '---', not indented"
    elif "\t" in found[: len(found) - len(found.lstrip())]:
        remedy = "indent with spaces, not tabs"
    elif "\xa0" in "".join(lines[max(0, line - 1) : line + 1]):
        remedy = "replace the no-break space here or just above with a plain one"
    elif found.startswith("```"):
        remedy = "remove the Markdown fence"
    elif "{{" in found:
        remedy = "quote the value, or move a Helm template into a chart's templates folder"
    return InputError(path, line + 1, f"invalid YAML: {error.problem}", remedy=remedy)


def _is_plain(event: Any) -> bool:
    return type(event) is yaml.ScalarEvent and not event.style and event.tag is None


class _Builder:
    def __init__(self, text: str, path: str, *, guarded: bool = False) -> None:
        self._text, self._path, self._guarded = text, path, guarded
        self._next = yaml.CSafeLoader(text).get_event
        self._anchors: dict[str, Json] = {}
        self._repeated: list[RepeatedKey] = []
        self._alias_bytes = 0
        self._values = 0

    def read(self) -> list[Document]:
        documents = []
        while (event := self._next()) is not None:
            if type(event) is yaml.DocumentStartEvent:
                self._anchors.clear()
                self._repeated.clear()
                first: Any = self._next()
                if (value := self._value(first, 0)) is not None:
                    line = first.start_mark.line + 1
                    documents.append(Document(value, self._path, line, self._text, tuple(self._repeated)))
        quota.charge("values", self._values % _VALUES_PER_CHARGE, self._path)
        return documents

    def _value(self, event: Any, depth: int) -> Json:
        kind = type(event)
        self._values += 1
        if self._values > limits.FILE_VALUES:
            raise self._error(event, f"the file holds more than {limits.FILE_VALUES:,} values", "split it")
        if self._values % _VALUES_PER_CHARGE == 0:
            quota.charge("values", _VALUES_PER_CHARGE, self._path, event.start_mark.line + 1)
        if kind is yaml.AliasEvent:
            return self._alias(event, depth)
        if anchor := event.anchor:
            self._anchors[anchor] = _UNFINISHED
        if kind is yaml.ScalarEvent:
            value = self._scalar(event)
        elif depth >= limits.NESTING:
            raise self._too_deep(event)
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if anchor and self._anchors[anchor] is _UNFINISHED:  # Or one inside it has taken the name.
            self._anchors[anchor] = value
        return value

    def _mapping(self, depth: int) -> Json:
        mapping: dict[str, Json] = {}
        inherited: set[str] = set()  # Overriding a key that '<<' brought is no repetition.
        event: Any
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._value(event, depth)
            value = self._value(self._next(), depth)
            if type(key) is not str:
                mapping[self._key(event, key)] = value
            elif key == "<<" and (_is_plain(event) or getattr(event, "tag", None) == _MERGE_TAG):
                # As in kubectl, a merge overwrites the keys above it, and the first of a list wins.
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise self._error(event, "'<<' can only merge maps", "give it an alias of a map")
                    inherited.update(name for name in merged if name not in mapping)
                    mapping.update(merged)
            else:
                if key in inherited:
                    inherited.remove(key)
                elif key in mapping:
                    self._repeated.append(RepeatedKey(mapping, key, mapping[key], event.start_mark.line + 1))
                mapping[key] = value
        return mapping

    def _key(self, event: Any, key: Json) -> str:
        if key is None or isinstance(key, dict | list):
            remedy = "quote it; a template's {{ }} is only filled in inside a chart"
            raise self._error(event, "a key is empty, a list or a map", remedy)
        as_typed: Json = resolve(event.value) if _is_plain(event) else key  # 1e7 is not 10000000 here.
        return key_text(as_typed)

    def _scalar(self, event: Any) -> Json:
        text = event.value
        if self._guarded:
            text = text.replace(_GUARD, "\\").replace(_GUARD_AS_READ, "")
        try:
            if event.tag is None:
                return text if event.style else plain(text)
            return tagged(text, event.tag)
        except ValueError:
            if event.tag:
                raise self._error(event, "a value does not suit its tag", "correct one of them") from None
            raise self._error(event, "JSON cannot hold this value", "quote it if it is text") from None

    def _alias(self, event: Any, depth: int) -> Json:
        if event.anchor not in self._anchors:
            remedy = "define the anchor earlier in this document, or quote a value that starts with '*'"
            raise self._error(event, "an alias names no anchor", remedy)
        if (value := self._anchors[event.anchor]) is _UNFINISHED:
            raise self._error(event, "an alias stands inside its own anchor", "remove it")
        if isinstance(value, dict | list):
            try:
                check_nesting(value, depth)
            except orjson.JSONEncodeError:
                raise self._too_deep(event) from None
        encoded = orjson.dumps(value)
        size = quota.copy_size(encoded)
        self._alias_bytes += size
        if self._alias_bytes > limits.ALIAS_BYTES:
            problem = f"aliases expand to more than {limits.ALIAS_BYTES // limits.MIB} MiB"
            raise self._error(event, problem, "use fewer aliases")
        quota.charge("copies", size, self._path, event.start_mark.line + 1)
        return orjson.loads(encoded)  # A copy, so that editing one use leaves the others alone.

    def _too_deep(self, event: Any) -> InputError:
        return self._error(event, f"values nest more than {limits.NESTING} deep", "flatten them")

    def _error(self, event: Any, problem: str, remedy: str) -> InputError:
        return InputError(self._path, event.start_mark.line + 1, problem, remedy=remedy)
