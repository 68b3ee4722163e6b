"""Reads a SOPS file without its key, by putting a stand-in in the place of each encrypted value.

A text's stand-in is made from its ciphertext, so the two change together. A boolean or a number gets a fixed one,
and a manifest whose kind or name is encrypted gets none. `unreadable` lists those, so that a change is still seen.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Literal

from reconciler.api.data import Json, dig, digest, encode
from reconciler.api.fleet import Place
from reconciler.api.secrecy import IDENTITY, leaves_by_pointer, stand_in
from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents

Format = Literal["yaml", "json", "binary", "dotenv", "ini"]

_CIPHERTEXT = re.compile(r"ENC\[AES256_GCM,[^\]\[]*+\]")
_FIXED = {"bool": True, "int": 1, "float": 1.0}
_FLAT_METADATA = re.compile(r"(?m)^(sops_|[#;] ?ENC\[).*\n?|^\[sops\]$(\n(?!\[).*)*")


def with_stand_ins(text: str, format: Format, path: str) -> bytes:
    """Returns what decrypting a file would give, with stand-ins for its values."""
    if format in ("yaml", "json"):
        documents = [value for value in _documents(text, path) if not _is_nameless(value)]
        return _written([_replaced(value, decoys=False) for value in documents], format)
    return _flat(text, format, decoys=False)


def with_decoys(text: str, format: Format, path: str, decrypted: bytes = b"") -> bytes:
    """Returns a file in which every encrypted value differs from both the real one and its stand-in.

    A manifest's kind and name are always shown, so they are taken from `decrypted` if they are encrypted.
    """
    if format not in ("yaml", "json"):
        return _flat(text, format, decoys=True)
    documents = _documents(text, path)
    if not decrypted:
        return _written(
            [_replaced(each, decoys=True) for each in documents if not _is_nameless(each)], format
        )
    decoys = [_replaced(each, decoys=True) for each in documents]
    for decoy, real in zip(decoys, read_documents(decrypted, path), strict=False):
        for *above, key in IDENTITY:
            if dig(decoy, *above, key) is not None:
                dig(decoy, *above)[key] = dig(real.value, *above, key)
    return _written(decoys, format)


def has_nameless_manifest(text: str, format: Format, path: str) -> bool:
    return format in ("yaml", "json") and any(map(_is_nameless, _documents(text, path)))


def unreadable(text: str, format: Format, path: str) -> Iterator[tuple[Place, str]]:
    """Yields each place whose stand-in does not follow its ciphertext, with a digest of that ciphertext."""
    if format not in ("yaml", "json"):
        return
    documents = _documents(text, path)
    if nameless := [value for value in documents if _is_nameless(value)]:
        yield Place(path, ""), digest(nameless)
    found: dict[str, list[str]] = {}
    for value in filterfalse(_is_nameless, documents):
        for pointer, leaf in leaves_by_pointer(value):
            if _type_of(leaf) in _FIXED:
                found.setdefault(pointer, []).append(leaf)
    yield from ((Place(path, pointer), digest(texts)) for pointer, texts in found.items())


def _documents(text: str, path: str) -> list[Json]:
    values = [document.value for document in read_documents(text.encode(), path)]
    return [
        {k: v for k, v in each.items() if k != "sops"} if isinstance(each, dict) else each for each in values
    ]


def _type_of(value: Json) -> str:
    """Returns the type of an encrypted value, or an empty string for any other."""
    if isinstance(value, str) and _CIPHERTEXT.fullmatch(value):
        return value.rpartition("type:")[2].removesuffix("]")
    return ""


def _is_nameless(value: Json) -> bool:
    is_manifest = dig(value, "apiVersion") is not None and dig(value, "metadata") is not None
    return is_manifest and any(_type_of(dig(value, *at)) for at in IDENTITY)


def _replaced(value: Json, *, decoys: bool) -> Json:
    if isinstance(value, dict):
        return {key: _replaced(item, decoys=decoys) for key, item in value.items()}
    if isinstance(value, list):  # sops turns a comment in a list into an item.
        return [_replaced(item, decoys=decoys) for item in value if _type_of(item) != "comment"]
    type = _type_of(value)
    if not type:
        return value
    return _FIXED[type] if type in _FIXED and not decoys else _text_for(value, decoys=decoys)


def _text_for(ciphertext: str, *, decoys: bool) -> str:
    return stand_in(f"decoy {ciphertext}" if decoys else ciphertext)


def _flat(text: str, format: Format, *, decoys: bool) -> bytes:
    if format == "binary":
        return _text_for(_CIPHERTEXT.findall(text)[0], decoys=decoys).encode()
    return _CIPHERTEXT.sub(
        lambda found: _text_for(found[0], decoys=decoys), _FLAT_METADATA.sub("", text)
    ).encode()


def _written(documents: Sequence[Json], format: Format) -> bytes:
    return b"".join(map(encode, documents)) if format == "json" else write_documents(documents).encode()
