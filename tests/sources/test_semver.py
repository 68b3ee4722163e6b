import contextlib
import itertools
import json
import subprocess
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.errors import ReconcilerError
from reconciler.sources import semver
from reconciler.sources.git.revisions import TAGS, Wanted
from reconciler.sources.semver import NotARange, in_range, is_range, newest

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


def generated_range(random):
    def bound():
        numbers = ".".join(random.choices("00112x*", k=random.randint(1, 3)))
        return (
            random.choice(["", "", "v"])
            + numbers
            + random.choice(["", "", "", "-0", "-rc.1", "-rc.1+b", "+b"])
        )

    def comparison():
        operator = random.choice(["", "=", "!=", ">", "<", ">=", "=>", "<=", "=<", "~", "~>", "^"])
        return operator + random.choice(["", " "]) + bound()

    def alternative():
        if random.random() < 0.1:
            return f"{bound()} - {bound()}"
        return random.choice([" ", ",", " , "]).join(comparison() for _ in range(random.choice([1, 1, 2])))

    return " || ".join(alternative() for _ in range(random.choice([1, 1, 1, 2])))


def test_helm_agrees(tools, tmp_path):
    random = Random(1)
    ranges = [*NEWEST, *(generated_range(random) for _ in range(600))]
    cores = [".".join(numbers) for numbers in itertools.product("012", repeat=3)]
    versions = [*VERSIONS, *cores, "v1", "1.1", "01.1.0", "3.0.0+b"]
    versions += [f"{core}-{pre}" for core in cores[::3] for pre in ("0", "rc.1", "rc.a")]
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: a, version: 1.0.0}")
    (tmp_path / "values.yaml").write_text(json.dumps({"ranges": ranges, "versions": versions}))
    (tmp_path / "templates/a.yaml").write_text(
        "answers: {{ range $r := .Values.ranges }}{{ range $.Values.versions }}"
        "{{ if semverCompare $r . }}{{ . }} {{ end }}{{ end }};{{ end }}"
    )
    output = subprocess.run([tools / "helm", "template", tmp_path], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    answers = output.stdout.partition("answers:")[2].split(";")[:-1]
    for constraint, answer in zip(ranges, answers, strict=True):
        assert set(in_range(versions, constraint)) == set(answer.split()), constraint


def test_versions_are_ordered_as_the_specification_says():
    rising = [
        "1.0.0-2",
        "1.0.0-11",
        "1.0.0-alpha",
        "1.0.0-alpha.1",
        "1.0.0-alpha.beta",
        "1.0.0-rc.1",
        "1.0.0",
    ]
    assert list(in_range([*rising, "1.0.0-01"], ">=0.0.0-0")) == rising[::-1]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("012.xv*-+|,<>=!~^ a", max_size=12))
def test_any_text_is_a_range_or_is_refused(text):
    with contextlib.suppress(NotARange):
        assert newest([*VERSIONS, text], text) in (None, text, *VERSIONS)


def test_there_is_a_limit_on_versions(monkeypatch):
    monkeypatch.setattr(semver, "MOST_VERSIONS", 5)
    with pytest.raises(ReconcilerError, match="more than 5 versions"):
        newest(VERSIONS, "*")


@pytest.mark.parametrize(
    ("tags", "revision", "expected"),
    [
        ("v1.0.0 v1.1.0 20240101 2024.01 2024-01-01 v2 latest", ">=1", "v1.1.0"),
        ("v1.2 v1.3 v1.2.1", ">=1.0", "v1.3"),
        ("v1.0.0 1.1.0 v2.0.0-rc.1", "*", "1.1.0"),
        ("v1.0.0 v1.1.0-rc.1 20240101-abc", "1.x-0", "v1.1.0-rc.1"),
        ("v2 v2.0 v2.0.0", "2.x", "v2.0.0"),
        ("2024.01.02 2024.02.01", ">=2024", "2024.02.01"),
        ("v1.4 v1.10 20240101", ">=1", "v1.10"),
        ("v1.0.0 20240101", "20240101", "20240101"),
    ],
)
def test_a_git_range_sees_only_versions(tags, revision, expected):
    refs = {TAGS + tag: f"{number:040}" for number, tag in enumerate(tags.split())}
    assert Wanted(revision=revision).choose(refs) == refs[TAGS + expected]


@pytest.mark.parametrize("constraint", ["main", ">=", "1.x ||", "* || nonsense", "1" * 1000])
def test_a_bad_range_is_an_error_even_with_no_versions(constraint):
    with pytest.raises(ReconcilerError, match="not a version range"):
        newest([], constraint)


def test_only_operators_and_wildcards_make_a_range():
    assert all(map(is_range, ["1.x", "v1.2.X", "*", "^1", ">=1 <2"]))
    assert not any(map(is_range, ["v1.2", "1234567", "main", "fix", "x-ray", "release/1.x"]))
