"""Completion scripts, generated from the parser so that they cannot fall behind it."""

import argparse
import shlex
from collections.abc import Iterator, Mapping

Commands = Mapping[str, argparse.ArgumentParser]

_PATHS = ("SOURCE", "FILE", "DIR", "FOLDER", "PATH", "PATH_OR_URL")


def completion(args: argparse.Namespace) -> int:
    print("\n".join(SHELLS[args.shell](args.commands)))
    return 0


def _words(action: argparse.Action) -> str:
    return " ".join(map(str, action.choices or ()))


def _bash(commands: Commands) -> Iterator[str]:
    """Yields the script for bash, which falls back on file names when it has no words to offer."""
    yield '_reconciler() {\n  local now="${COMP_WORDS[COMP_CWORD]}" words=""'
    yield '  case "$COMP_CWORD ${COMP_WORDS[1]} ${COMP_WORDS[COMP_CWORD-1]} $now" in'
    yield f'    "1 "*) words="{" ".join(commands)} --help --version" ;;'
    for name, parser in commands.items():
        flags = [flag for action in parser._actions for flag in action.option_strings]
        yield f'    *" {name} "*" -"*) words="{" ".join(flags)}" ;;'
        for action in parser._actions:
            if not action.choices:
                continue
            for before in action.option_strings or [name]:
                yield f'    *" {name} {before} "*) words="{_words(action)}" ;;'
    yield '  esac\n  COMPREPLY=($(compgen -W "$words" -- "$now"))\n}'
    yield "complete -o default -F _reconciler reconciler"


def _zsh(commands: Commands) -> Iterator[str]:
    described = " ".join(shlex.quote(f"{name}:{parser.description}") for name, parser in commands.items())
    yield f"#compdef reconciler\n_reconciler() {{\n  local -a names=({described})"
    yield "  if (( CURRENT == 2 )); then _describe command names; return; fi"
    yield "  shift words; (( CURRENT-- ))\n  case $words[1] in"
    for name, parser in commands.items():
        specs = " ".join(shlex.quote(spec) for action in parser._actions for spec in _zsh_specs(action))
        yield f"    {name}) _arguments {specs} ;;"
    yield "  esac\n}"
    yield 'if [[ $funcstack[1] == _reconciler ]]; then _reconciler "$@"; else compdef _reconciler reconciler; fi'


def _zsh_specs(action: argparse.Action) -> Iterator[str]:
    if action.choices:
        offer = f"({_words(action)})"
    elif action.metavar in _PATHS:
        offer = "_files"
    else:
        offer = '_guard "^-*"'
    value = "" if action.nargs == 0 else f":{action.dest}:{offer}"
    help = (action.help or "").replace("[", "(").replace("]", ")").replace(":", r"\:")
    if not action.option_strings:
        yield value
    for flag in action.option_strings:
        yield f"*{flag}[{help}]{value}"


def _fish(commands: Commands) -> Iterator[str]:
    yield "complete -c reconciler -f"
    for name, parser in commands.items():
        description = shlex.quote(parser.description or "")
        yield f"complete -c reconciler -n __fish_use_subcommand -a {name} -d {description}"
        for action in parser._actions:
            words = ["complete", "-c", "reconciler", "-n", f"__fish_seen_subcommand_from {name}"]
            for flag in action.option_strings:
                words += ["-l" if flag.startswith("--") else "-s", flag.lstrip("-")]
            if action.option_strings:
                words += ["-d", action.help or ""]
                if action.nargs != 0:
                    words.append("-r")
            words += ["-F"] if action.metavar in _PATHS else ["-f", "-a", _words(action)]
            yield shlex.join(words)


SHELLS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
