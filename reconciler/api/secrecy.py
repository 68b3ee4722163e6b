"""The rule for what may be shown of anything that may hold a secret. Every output applies it from here.

No value is shown. A key is shown only if it is an ordinary name and has a value, because a slip turns a value
into a key: `{pw:VALUE}` and `{pw=VALUE}` give a key that is no name, and `{pw, VALUE}` one that has no value.
Not even the start of such a key is shown, since a value may itself hold `:` or `=`.
"""

import re
from collections.abc import Iterator

from reconciler.api.data import Json, Object, encode

HIDDEN = "(hidden)"
HIDDEN_KEY = "(hidden key)"

_NAME = re.compile(r"[-\w./$~]{1,253}", re.ASCII)
# A line of padded base64 in an env file is read as a key whose value is "=", which a Secret holds as "PQ==".
_NO_VALUE = (None, "", "=", "PQ==")


def holds_secret(obj: Object) -> bool:
    """Says whether an object is a Secret, is a misspelt one, or wraps one."""
    kind = str(obj.get("kind")).lower()
    if kind in ("secret", "secrets", "federatedsecret") or "stringData" in obj:
        return True
    if obj.get("apiVersion") == "v1" and "data" in obj:
        return kind != "configmap"
    # Searching the JSON first spares nearly every object the walk, which is far slower.
    return b'"kind":"Secret"' in encode(obj) and any(_is_secret_with_data(part) for part in _maps_in(obj))


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def may_show_key(key: str, value: Json) -> bool:
    return is_name(key) and value not in _NO_VALUE


def shown_key(key: str, value: Json) -> str:
    return key if may_show_key(key, value) else HIDDEN_KEY


def shown_keys(*versions: Object) -> dict[str, str]:
    """Maps each key of several versions of one map to what is shown. Hidden keys are numbered."""
    shown = {}
    hidden = 0
    for key in sorted({key for version in versions for key in version}):
        if any(may_show_key(key, version.get(key)) for version in versions):
            shown[key] = key
        else:
            hidden += 1
            shown[key] = HIDDEN_KEY if hidden == 1 else f"(hidden key {hidden})"
    return shown


def hidden_keys(value: Json) -> set[str]:
    """Returns the keys, at any depth, that must not be shown."""
    return {key for part in _maps_in(value) for key, item in part.items() if not may_show_key(key, item)}


def shown_path(path: str, value: Json) -> str:
    """Cuts a path into `value` that a server has spelt, such as `data[key]`, at its first hidden key."""
    steps = [re.escape(key) for key in hidden_keys(value) if key and key in path]
    if steps and (found := re.search(rf"(?:^|[.\[])(?:{'|'.join(steps)})(?:$|[.\[\]])", path)):
        before = path[: found.start()]
        return f"{before}.{HIDDEN_KEY}" if before else HIDDEN_KEY
    return path


def _is_secret_with_data(part: Object) -> bool:
    return part.get("kind") == "Secret" and ("data" in part or "stringData" in part)


def _maps_in(value: Json) -> Iterator[Object]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _maps_in(item)
