"""Finds the `values.schema.json` files that helm must not be given.

helm follows a schema's references to any file or URL, with the daemon's rights, and quotes what it finds.
"""

import json
import re

from reconciler.api.errors import InputError

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_BUILT_IN = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/2019-09/|draft/2020-12/)?schema#?")


def reaches_outside(schema: bytes, path: str) -> bool:
    outside = False

    def inspect(pairs: list[tuple[str, object]]) -> None:
        nonlocal outside
        for key, value in pairs:
            if isinstance(value, str):
                outside |= key in _REFERENCES and not value.startswith("#")
                outside |= key == "$schema" and not _BUILT_IN.fullmatch(value)

    try:
        json.loads(schema.decode(errors="replace").strip() or "{}", object_pairs_hook=inspect)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        raise InputError(path, line, "this is not valid JSON", remedy="correct it") from None
    return outside
