"""Keeps out of an error what substitution or decryption has put into the fields of Flux's objects."""

import re
from collections.abc import Iterable, Set

from reconciler.api.data import Json, leaves
from reconciler.api.errors import InputError, InputErrors, ReconcilerError, TransientError
from reconciler.api.secrecy import HIDDEN
from reconciler.formats.flux.objects import Found

# Words are compared in place of whole values, because a message may quote a part of a path or a URL.
_WORD = re.compile(r"\w+")


def without_secrets(error: ReconcilerError, objects: Iterable[Found]) -> ReconcilerError:
    """Returns the error without the words that a secret has brought into one of the objects."""
    secret: set[str] = set()
    for found in objects:
        if found.decoy != found.value:
            public = _words([found.decoy, found.written.value, list(found.name)])
            secret |= _words(found.value.get("spec")) - public
    return _masked(error, secret)


def _words(value: Json) -> set[str]:
    return {word for leaf in leaves(value) for word in _WORD.findall(str(leaf))}


def _masked(error: ReconcilerError, secret: Set[str]) -> ReconcilerError:
    def mask(text: str) -> str:
        return _WORD.sub(lambda word: HIDDEN if word[0] in secret else word[0], text)

    if mask(str(error)) == str(error):
        return error
    if isinstance(error, InputErrors):
        return InputErrors([_masked(each, secret) for each in error.errors])
    if isinstance(error, InputError):
        return InputError(mask(error.path), error.line, mask(error.problem), remedy=mask(error.remedy))
    return (TransientError if isinstance(error, TransientError) else ReconcilerError)(mask(str(error)))
