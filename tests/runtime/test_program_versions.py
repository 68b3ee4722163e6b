import asyncio
import os

import pytest

from reconciler.runtime import programs
from reconciler.runtime.program_versions import REQUIREMENTS, version_in
from reconciler.runtime.programs import ProgramError
from tests.support.chart_servers import chart_files


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Puts a script on PATH, which lists its calls in the file `calls`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def put(name, script):
        (folder / name).write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n{script}\n')
        (folder / name).chmod(0o755)
        return folder / name

    return put


def failing(name, version):
    return f'[ "$1" = {REQUIREMENTS[name].question[0]} ] && echo "{version}" || exit 1'


@pytest.mark.parametrize(
    ("name", "says", "found", "needed"),
    [
        ("helm", "v3.16.4+g7877b45", "3.16.4", "4.0.0"),
        ("helm", "v3.15+unreleased+g42423b2", "3.15", "4.0.0"),
        ("kustomize", "{Version:kustomize/v4.5.7 GitCommit:56d82a8 GoOs:linux}", "4.5.7", "5.0.0"),
        ("sops", "NAME:\n   sops\n\nVERSION:\n   3.7.1\n", "3.7.1", "3.7.2"),
    ],
)
def test_a_failure_of_an_old_program_names_it(on_path, tmp_path, name, says, found, needed):
    path = on_path(name, failing(name, says))
    for _ in range(2):
        with pytest.raises(
            ProgramError, match=f"^{name} {found} at {path} is too old: .* {needed} .* upgrade it"
        ):
            asyncio.run(programs.run(name, ["build"], cwd=tmp_path))
    assert len((tmp_path / "calls").read_text().splitlines()) == 3


@pytest.mark.parametrize("says", ["v5.0.0", "v5.0", "(devel) go1.22.3"])
def test_a_failure_of_any_other_is_the_callers_to_explain(on_path, tmp_path, says):
    on_path("kustomize", failing("kustomize", says))
    assert asyncio.run(programs.run("kustomize", ["build"], cwd=tmp_path)).status == 1


def test_a_success_costs_no_check(on_path, tmp_path):
    on_path("helm", "true")
    asyncio.run(programs.run("helm", ["template", "--", "a"], cwd=tmp_path))
    assert (tmp_path / "calls").read_text() == "template --color=never -- a\n"


@pytest.mark.parametrize("name", REQUIREMENTS)
def test_the_real_programs_tell_their_versions(tools, tmp_path, name):
    answer = asyncio.run(programs.run(name, REQUIREMENTS[name].question, cwd=tmp_path))
    assert REQUIREMENTS[name].oldest <= version_in(answer.stdout) < (10,)


def test_the_chart_is_not_blamed(on_path, cli, repo):
    path = on_path("helm", failing("helm", "v3.16.4+g7877b45"))
    repo.commit(chart_files())
    done = cli("render", repo.path)
    assert done.returncode == 1
    assert done.stderr.count(f"helm 3.16.4 at {path} is too old") == 1
    assert "Chart.yaml" not in done.stderr
