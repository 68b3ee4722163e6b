"""All that a cluster in pull mode may read of the home: its own grants, and the decisions that concern it."""

from collections.abc import Iterable

import orjson

from reconciler.api.decisions import Facts
from reconciler.pipeline import decisions
from reconciler.sharding import grants
from reconciler.sharding.grants import Grant, Grants


def write(granted: Iterable[Grant], facts: Facts) -> bytes:
    parts = {"grants": grants.write(granted), "decisions": decisions.encode(facts)}
    return orjson.dumps({name: orjson.Fragment(part) for name, part in parts.items()})


def read(content: bytes) -> tuple[Grants, Facts]:
    try:
        found = orjson.loads(content)
        return grants.read(orjson.dumps(found["grants"])), decisions.decode(orjson.dumps(found["decisions"]))
    except (ValueError, KeyError, TypeError):
        return {}, {}
