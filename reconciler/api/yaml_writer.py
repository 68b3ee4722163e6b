"""Writes YAML that kubectl reads back unchanged. PyYAML alone leaves `y`, `1e3` and `08` unquoted."""

from collections.abc import Iterable

import yaml

from reconciler.api.data import Json
from reconciler.api.yaml_scalars import resolve


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Json) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None if isinstance(resolve(text), str) else '"'
    if "\n" in text:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _represent_text)


def write_documents(values: Iterable[Json]) -> str:
    """Returns a YAML stream with sorted keys and no folded lines."""
    return yaml.dump_all(values, Dumper=_Dumper, allow_unicode=True, width=2**30)
