import subprocess

import pytest

from reconciler.api.errors import ReconcilerError
from reconciler.sources.semver import is_range, newest

VERSIONS = ["0.0.3", "0.2.5", "0.3.0", "v1.2.3", "1.2.10", "1.10.0", "1.11.0-rc.1", "2.0.0", "2.1.0-rc.2",
            "2.1.0-rc.10"]  # fmt: skip
NEWEST = {
    "*": "2.0.0",
    "1.x": "1.10.0",
    "1.2.*": "1.2.10",
    "1.2": "1.2.10",
    "1.2.3": "v1.2.3",
    "^1.2.3": "1.10.0",
    "^1.x": "1.10.0",
    "^0.2": "0.2.5",
    "^0.0.3": "0.0.3",
    "~1.2.x": "1.2.10",
    "~>1.2": "1.2.10",
    ">= 1.x, < 2": "1.10.0",
    "<=1.x": "1.10.0",
    "<1.x": "0.3.0",
    "1.0 - 1.11": "1.10.0",
    "0.x || 1.2.x": "1.2.10",
    "!=2.0.0": "1.10.0",
    ">=0.0.0-0": "2.1.0-rc.10",
    ">2.x": None,
}


@pytest.mark.parametrize(("constraint", "expected"), NEWEST.items())
def test_newest(constraint, expected):
    assert newest([*VERSIONS, "latest", "release-9"], constraint) == expected


def test_helm_agrees(tools, tmp_path):
    pairs = [(constraint, version) for constraint in NEWEST for version in VERSIONS]
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: a, version: 1.0.0}")
    asked = " ".join(f'{{{{ semverCompare "{constraint}" "{version}" }}}}' for constraint, version in pairs)
    (tmp_path / "templates/a.yaml").write_text(f"answers: {asked}")
    output = subprocess.run(
        [tools / "helm", "template", tmp_path], capture_output=True, text=True, check=True
    )
    answers = [word == "true" for word in output.stdout.partition("answers:")[2].split()]
    assert {pair: bool(newest([pair[1]], pair[0])) for pair in pairs} == dict(
        zip(pairs, answers, strict=True)
    )


def test_a_full_version_beats_the_tag_that_moves():
    assert newest(["v2.0.0", "v2"], "2.x") == "v2.0.0"


@pytest.mark.parametrize("constraint", ["main", ">=", "1.x ||", "* || nonsense", "1" * 1000])
def test_a_bad_range_is_an_error_even_with_no_versions(constraint):
    with pytest.raises(ReconcilerError, match="not a version range"):
        newest([], constraint)


def test_only_operators_and_wildcards_make_a_range():
    assert all(map(is_range, ["1.x", "v1.2.X", "*", "^1", ">=1 <2"]))
    assert not any(map(is_range, ["v1.2", "1234567", "main", "fix", "x-ray", "release/1.x"]))
