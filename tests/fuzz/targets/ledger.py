"""The ledger's decoder, in both formats.

An input is the JSON of a head, before compression. Few edits of JSON are still JSON, so an input that starts
with a zero byte is a list of changes to the values of a sound head instead. Whatever is accepted must also
survive being advanced to a new commit and stored again, since the daemon does that next.
"""

import base64
import copy
import gzip
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from reconciler.api.errors import ReconcilerError
from reconciler.ledger import codec
from reconciler.ledger.advance import advance
from reconciler.ledger.entries import Desired, Writer

_VALUES = [
    None, True, -1, 1.5, 2**63, "", "Patch", "eno.azure.io/v1", "CustomResourceDefinition", "Secret", "v1",
    "HorizontalPodAutoscaler", "autoscaling/v2", "rollback", [], [""], [[]], {}, {"chunks": [""]},
    {"annotations": {"kubernetes.io/service-account.name": []}}, {"reconciler.gitops/overrides": "[{}]"},
    {"comparePatches": [{"name": "("}]}, {"added_objects": -5}, {"name": [], "namespace": {}},
]  # fmt: skip
_FORMAT_1 = Path(__file__).parents[2] / "ledger" / "ledger-format-1.json"


@cache
def _heads():
    secrets = json.loads(_FORMAT_1.read_text())
    [head] = [secret for secret in secrets if "." not in secret["metadata"]["name"]]
    stored = base64.b64decode(head["data"]["ledger"])
    pages = {secret["metadata"]["name"]: base64.b64decode(secret["data"]["ledger"]) for secret in secrets}
    old = codec.read_head(stored)
    ledger = codec.decode(old, pages).ledger
    small = {name: entry for name, entry in ledger.entries.items() if name != "large"}
    writer = Writer(process="1", host="host", cluster="local", ref="branch main", settings="digest")
    new = json.loads(gzip.decompress(_encoded(replace(ledger, entries=small, writer=writer), old.repo)))
    for entry in new["entries"].values():
        for release in filter(None, (entry["release"], entry["previous"])):
            release["id"] = "not in memory"
    return gzip.decompress(stored), json.dumps(new).encode()


def seeds():
    yield from _heads()
    yield from (b"\0\1" + bytes([0, place, 0]) for place in range(0, 250, 25))


def _edited(program):
    """Each three bytes name a value of the head, and what replaces it. One choice removes it."""
    head = json.loads(_heads()[len(program) > 0 and program[0] % 2])
    for start in range(1, min(len(program) - 2, 30), 3):
        places = list(_places(head))
        if not places:
            break
        parent, key = places[int.from_bytes(program[start : start + 2]) % len(places)]
        if (choice := program[start + 2] % (len(_VALUES) + 1)) == len(_VALUES):
            del parent[key]
        else:
            parent[key] = copy.deepcopy(_VALUES[choice])
    return json.dumps(head).encode()


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def run(data):
    if data.startswith(b"\0"):
        data = _edited(data[1:])
    try:
        head = codec.read_head(gzip.compress(data, 1))
        ledger = codec.decode(head, {}).ledger
    except (*codec.UNREADABLE, ReconcilerError):
        return
    emptied = advance(ledger, Desired(commit="next", scope=ledger.scope, wanted={}))
    for each in (ledger, emptied):
        again = codec.decode(codec.read_head(_encoded(each, head.repo)), {})
        assert again.whole and again.ledger.entries.keys() == each.entries.keys()


def _encoded(ledger, identity):
    entries = {name: codec.encode_entry(entry, {}) for name, entry in ledger.entries.items()}
    return codec.encode_head(ledger, identity, [], {}, entries)
