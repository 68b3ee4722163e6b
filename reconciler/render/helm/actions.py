"""What a template can do, judged from its `{{ }}` actions without running it. Errs towards "it can"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from reconciler.api.data import Json

# Functions that answer differently for equal inputs.
UNSTABLE = re.compile(
    r"(rand|gen)[A-Z]\w*|lookup|getHostByName|now|ago|uuidv4|htpasswd|bcrypt|encryptAES|shuffle"
)

# Whatever is left open takes the rest of the text, so that no input is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?|`[^`]*+`?' + r"|'(?:[^'\\\n]|\\.)*+'?"
_ACTION = re.compile(rf"\{{\{{(?:-\s)?(?:/\*.*?(?:\*/|\Z)|((?:{_STRING}|[^}}]|\}}(?!\}}))*+))", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|[\w.$]+", re.DOTALL)
_FILE_READ = re.compile(r"\.Files\.(Get|GetBytes|Lines|Glob)\Z")
_FIXED_START = re.compile(r'["`]([^"`*?\[{\\]*)')
_MOST_PREFIXES = 1000


@dataclass(slots=True)
class Uses:
    unstable: set[str] = field(default_factory=set)
    tpl: bool = False
    file_prefixes: set[str] = field(default_factory=set)  # Of what it reads by `.Files`; "" for anything.

    def scan(self, template: str) -> None:
        for action in _ACTION.findall(template):
            tokens = _TOKEN.findall(action)
            for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
                self._note(token, following)
        if len(self.file_prefixes) > _MOST_PREFIXES:  # Each file of the chart is compared with each prefix.
            self.file_prefixes = {""}

    def _note(self, token: str, following: str) -> None:
        if token[0] in '"`':
            if token[1:-1] == "Files":
                self.file_prefixes.add("")
            elif "{{" in token:  # Perhaps an argument of `tpl`.
                self.unstable.update(filter(UNSTABLE.fullmatch, re.findall(r"[\w.$]+", token)))
                self.file_prefixes.update([""] if "Files" in token else [])
        elif _FILE_READ.search(token) and (start := _FIXED_START.match(following)):
            self.file_prefixes.add(start[1])
        elif "Files" in token.split("."):
            self.file_prefixes.add("")
        elif token == "tpl":
            self.tpl = True
        elif UNSTABLE.fullmatch(token):
            self.unstable.add(token)


def strings(value: Json) -> Iterator[str]:
    """Every key and every string within a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)
