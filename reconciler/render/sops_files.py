"""Recognises SOPS files, and takes out of their metadata every key that sops would ask a server for."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import yaml

from reconciler.api.data import Json, Object, dig, encode
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import Document, decode, read_documents

Format = Literal["yaml", "json", "binary", "dotenv", "ini"]

_MARK = "ENC[AES256_GCM,"
_MARKS = [_MARK.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
_CIPHERTEXT = re.compile(rb'(?<!\\)"(ENC\[AES256_GCM,|RU5DW0FFUzI1Nl9HQ00s)')  # Plain, or in base64.
_SIGNS: dict[Format, str] = {
    "dotenv": r"(?m)^sops_mac=ENC\[",
    "ini": r"(?m)^\[sops\]$",
    "json": r'(?s)\A\s*\{.*[{,]\s*"sops"\s*:\s*\{',
    "yaml": r"""(?m)^["']?sops["']? *:""",
}
_SETTING = re.compile(r"lastmodified|mac|version|shamir_threshold|mac_only_encrypted|(un)?encrypted_\w+")
_LOCAL_KEYS = {"age": ("recipient", "enc"), "pgp": ("fp", "enc", "created_at")}
_FLAT_NESTING = re.compile("(?i)__list_|__map_")
_FLAT_LOCAL_KEY = re.compile(r"(sops_)?(key_groups__list_\d+__map_)?(age|pgp)__list_\d+__map_\w+ *=")


class Part(NamedTuple):
    text: str
    format: Format | None  # None if it is not encrypted.


def clean(data: bytes, path: str) -> str:
    return decode(data, path).replace("\r\n", "\n").replace("\n\ufeff", "\n")


def format_of(data: bytes, path: str) -> Format | None:
    if not any(mark in data for mark in _MARKS):
        return None
    text = clean(data, path)
    return next((name for name, sign in _SIGNS.items() if re.search(sign, text)), None)


def refuse_ciphertext(document: Document) -> None:
    """The last line of defence, for ciphertext that arrived by a way that is not decrypted."""
    if _CIPHERTEXT.search(encode(document.value)):
        name = f"{document.value['kind']} {document.value['metadata']['name']}"
        remedy = "keep the file's `sops` block, and use it as a manifest, a kustomize input or a values file"
        raise document.error((), f"{name} holds values that are still encrypted", remedy=remedy)


def parts(data: bytes, path: str) -> list[Part]:
    """What to give to sops, in order. A YAML file may join several that were encrypted apart."""
    text, format = clean(data, path), format_of(data, path)
    if format == "yaml":
        groups = itertools.groupby(_yaml_documents(text, path), key=lambda pair: pair[0])
        return [Part("---\n".join(t for _, t in group), "yaml" if mac else None) for mac, group in groups]
    if format == "json":
        return [_json_part(text, path)]
    kept = (
        line for line in text.split("\n") if _FLAT_LOCAL_KEY.match(line) or not _FLAT_NESTING.search(line)
    )
    return [Part("\n".join(kept), format)]


def _json_part(text: str, path: str) -> Part:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise _damaged(path, None) from None
    if not isinstance(value.get("sops"), dict):
        return Part(text, None)
    _check_keys(list(value), path, 1)
    binary = value.keys() == {"data", "sops"} and not path.lower().endswith(".json")
    return Part(json.dumps(value | {"sops": _local(value["sops"])}), "binary" if binary else "json")


def _yaml_documents(text: str, path: str) -> Iterator[tuple[Json, str]]:
    """Each document's MAC and text. The rest of the text is kept as typed, because the MAC covers it."""
    read_documents(text.encode(), path)  # For its limits, and for errors with the right line.
    line = 1
    for chunk in re.split(r"(?m)^---(?: +#.*| *)(?:\n|\Z)", text):
        documents = read_documents(chunk.encode(), path)
        if len(documents) > 1:
            raise _damaged(path, line)
        if documents and isinstance(metadata := dig(documents[0].value, "sops"), dict):
            yield metadata.get("mac") or "none", _with_metadata(chunk, _local(metadata), path, line)
        elif documents:
            yield None, chunk + "\n"
        line += chunk.count("\n") + 1


def _with_metadata(text: str, metadata: Object, path: str, line: int) -> str:
    try:
        pairs = getattr(yaml.compose(text, Loader=yaml.CSafeLoader), "value", ())
    except yaml.YAMLError:
        raise _damaged(path, line) from None
    _check_keys([None if key.tag.endswith(":binary") else key.value for key, _ in pairs], path, line)
    key, value = next(pair for pair in pairs if pair[0].value == "sops")
    start, end = key.start_mark, value.end_mark
    if start.column or end.index <= start.index:
        raise _damaged(path, line)
    rewritten = f"{text[: start.index]}sops: {json.dumps(metadata)}\n{text[end.index :]}\n"
    if [dig(d.value, "sops") for d in read_documents(rewritten.encode(), path)] != [metadata]:
        raise _damaged(path, line)
    return rewritten


def _check_keys(keys: list[Json], path: str, line: int) -> None:
    """No second spelling of the metadata may reach sops unseen."""
    doubtful = [key for key in keys if not isinstance(key, str) or key.casefold() in ("sops", "<<")]
    if doubtful != ["sops"]:
        raise _damaged(path, line)


def _local(metadata: Object) -> Object:
    kept = {k: v for k, v in metadata.items() if _SETTING.fullmatch(k) and not isinstance(v, dict | list)}
    if groups := _maps(metadata.get("key_groups")):
        kept["key_groups"] = [_local_keys(group) for group in groups]
    return kept | _local_keys(metadata)


def _local_keys(group: Object) -> Object:
    return {
        kind: [{name: str(key.get(name, "")) for name in names} for key in _maps(group.get(kind))]
        for kind, names in _LOCAL_KEYS.items()
        if group.get(kind)
    }


def _maps(value: Json) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _damaged(path: str, line: int | None) -> InputError:
    return InputError(path, line, "this is not laid out as sops writes it", remedy="encrypt it again")
