"""Refuses a manifest in which a slip has moved a secret value to a place that would be shown or sent as a name."""

import re

from reconciler.api.data import dig
from reconciler.api.yaml_reader import Document

_DATA_KEY = re.compile(r"[-._a-zA-Z0-9]{1,253}")  # What Kubernetes accepts.


def refuse_slips(document: Document) -> None:
    """Raises InputError, which gives the line and quotes nothing of it."""
    is_secret = document.value["kind"] in ("Secret", "FederatedSecret")
    identity: list[tuple[str, ...]] = [("apiVersion",), ("kind",), ("metadata", "namespace")]
    if is_secret:  # The names of some other kinds, such as roles, may hold spaces.
        identity.append(("metadata", "name"))
    for at in identity:
        text = dig(document.value, *at)
        # YAML joins a line that is indented too far to the value above it.
        if isinstance(text, str) and re.search(r"\s", text):
            remedy = "check the indentation of the next line"
            raise document.error(at, f"{'.'.join(at)} holds a space or a second line", remedy=remedy)
    if is_secret:
        _check_keys(document, "data")
        _check_keys(document, "stringData")


def _check_keys(document: Document, section: str) -> None:
    entries = document.value.get(section)
    if not isinstance(entries, dict):
        return
    for key in entries:
        if not _DATA_KEY.fullmatch(key):
            problem = f"a key in {section} of Secret {document.value['metadata']['name']} is not a valid name"
            remedy = (
                "write `key: value` with its space, and use only letters, digits, '-', '_' and '.' in keys"
            )
            raise document.error((section, key), problem, remedy=remedy)
