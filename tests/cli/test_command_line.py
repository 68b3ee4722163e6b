"""Conventions that hold for every command."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from reconciler.api.fleet import State
from reconciler.cli import arguments, status
from reconciler.cli.main import build_parser
from reconciler.sandbox.daemon import COMMAND
from tests.support import objects as o
from tests.support.git_servers import program
from tests.support.repo import write_files

ROOT = Path(__file__).parents[2]


def parse(*words):
    args = build_parser().parse_args(words)
    arguments.read_variables(args.parser, args)
    return args


@pytest.mark.parametrize("words", [["--help"], ["status"], ["explain", "web"]])
def test_quick_commands_import_only_the_standard_library(environment, words):
    script = """
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))
from reconciler.cli.main import main
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, *words], env=environment(), capture_output=True, text=True
    )
    packages = {name.partition(".")[0] for name in done.stderr.splitlines()[-1].split()}
    assert packages - (sys.stdlib_module_names - {"asyncio"}) == {"reconciler"}


def test_examples_parse_and_the_manual_covers_every_command():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, parser in parse("completion", "bash").commands.items():
        assert re.search(f"`{name}[` ]", manual), f"docs/cli.md lacks {name}"
        for example in parser.epilog.splitlines()[1:]:
            assert parse(*shlex.split(example.partition(">")[0])[1:]).parser.prog == parser.prog
    assert set(status.STATES) == set(get_args(State))


@pytest.mark.parametrize(("name", "commands"), [("github", ["validate", "plan"]), ("github-app", ["plan"])])
def test_the_sample_workflows_use_real_options(name, commands):
    workflow = (ROOT / f"samples/ci/{name}.yaml").read_text()
    lines = re.findall(r"reconciler ((?:plan|validate) [^>\n]*)", workflow)
    assert [parse(*shlex.split(line)).function for line in lines] == [f"review:{each}" for each in commands]


@pytest.mark.parametrize(
    ("name", "text"), [("OUTPUT", "yaml"), ("WAIT", "maybe"), ("TIMEOUT", "5"), ("LOG_LEVEL", "loud")]
)
def test_a_bad_variable_is_refused_by_name(monkeypatch, capsys, name, text):
    monkeypatch.setenv(f"RECONCILER_{name}", text)
    with pytest.raises(SystemExit) as stopped:
        parse("sync", ".")
    assert stopped.value.code == 2
    assert f"RECONCILER_{name}: should be" in capsys.readouterr().err


def test_variables_stand_in_for_options_and_yield_to_them(monkeypatch):
    given = {
        "OUTPUT": "yaml",
        "WAIT": "True",
        "TIMEOUT": "2m",
        "PATH": "a, b",
        "SOURCE": "here",
        "BASE": "main",
    }
    for name, text in given.items():
        monkeypatch.setenv(f"RECONCILER_{name}", text)
    args = parse("sync", "-o", "json")
    assert (args.output, args.wait, args.timeout, args.path, args.source) == (
        "json",
        True,
        120,
        ("a", "b"),
        "here",
    )
    args = parse("plan", "-o", "text", "--config", "fleet", "--path", "c")
    assert (args.base, args.source, args.path) == ("main", None, ("c",))


def test_a_long_result_is_whole_although_a_signal_cuts_an_unbuffered_write_short(environment, tmp_path):
    write_files(tmp_path / "app", {"a.yaml": o.config_map("a", text="x" * 500_000)})
    env = environment({"PYTHONUNBUFFERED": "1"})
    with subprocess.Popen([*COMMAND, "render", tmp_path / "app"], env=env, stdout=subprocess.PIPE) as process:
        select.select([process.stdout], [], [])
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read().endswith(b"metadata:\n  name: a\n  namespace: default\n")


def test_colour_is_for_terminals_and_yields_to_no_color(environment, tmp_path):
    write_files(tmp_path / "app", {"fleet.yaml": "colour: red\n", "a.yaml": o.config_map("a")})

    def shown(**variables):
        ours, theirs = pty.openpty()
        env = environment({"TERM": "xterm", "NO_COLOR": None} | variables)
        subprocess.run([*COMMAND, "validate", tmp_path / "app"], env=env, stdout=theirs, check=True)
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            return terminal.read(4096)

    assert b"\x1b[33mwarning" in shown()
    assert b": warning: " in shown(NO_COLOR="1")


@pytest.mark.parametrize("shell", ["bash", "fish"])
def test_completion_offers_commands_options_and_choices(cli, shell, tmp_path):
    (tmp_path / "script").write_text(cli("completion", shell).stdout)

    def offers(line):
        words = line.split(" ")
        bash = f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _reconciler; "
        bash += 'printf "%s\\n" "${COMPREPLY[@]}"'
        command = f"source ./script; {bash if shell == 'bash' else f'complete -C {shlex.quote(line)}'}"
        done = subprocess.run(
            [program(shell, shell), "-c", command], cwd=tmp_path, capture_output=True, text=True
        )
        return {row.split("\t")[0] for row in done.stdout.splitlines()}

    assert offers("reconciler pl") == {"plan"}
    assert offers("reconciler plan --bas") == {"--base"}
    assert offers("reconciler plan . -o ") == {"text", "json", "markdown"}
    assert offers("reconciler schema ") == {"fleet", "config"}


@pytest.mark.parametrize("address", ["http://[x", "127.0.0.1:99999", "ftp://127.0.0.1", "http://"])
def test_a_malformed_server_is_refused_before_the_token_is_read(cli, address):
    done = cli("status", "--server", address)
    assert (done.returncode, done.stderr) == (
        2,
        "error: --server should be an address such as http://127.0.0.1:8080\n",
    )
