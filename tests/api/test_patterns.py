"""Patterns, patches and expressions from users take time in proportion to their size, or are refused."""

import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from reconciler.api import limits
from reconciler.api.annotations import parse_overrides
from reconciler.api.config import GitRepo, GitRepoRestriction
from reconciler.api.errors import InputError, InputErrors
from reconciler.api.fleet import FleetFile
from reconciler.api.globs import glob_matcher
from reconciler.api.release import restore_release
from reconciler.api.schema import parse
from reconciler.api.selectors import compile_pattern
from reconciler.api.yaml_reader import Document
from reconciler.interpret import cel
from reconciler.placement.tenancy import Restricted, check_repo
from reconciler.render import strategic
from reconciler.render.helm.values import _keys_above
from reconciler.sources.charts.logins import matches
from reconciler.sources.charts.reference import Reference
from tests.support.objects import config_map

BACKTRACKING = "([a-z0-9]+-?)+-migrate$"
NAME = "payments-service-production-settings-europe-west"


@pytest.fixture(autouse=True)
def _quick():
    began = time.process_time()
    yield
    assert time.process_time() - began < 5


def test_gos_syntax_is_understood():
    assert compile_pattern(r"^[[:alpha:]]+\Q.\E\pN\z").found_in("web.1")
    assert not compile_pattern("web").matches_start_of("my-web")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(["a", "b-", ".", "a*", "(a|b)+", "[^a]?", "^", "$", "|"]), max_size=5).map(
        "".join
    ),
    st.text("ab-é", max_size=6),
)
def test_everyday_patterns_mean_what_they_do_in_python(pattern, text):
    assert compile_pattern(pattern).found_in(text) == bool(re.search(pattern, text))


@pytest.mark.parametrize(
    ("patches", "problem"),
    [
        ([{"name": "^(?!web)"}], "Go's syntax"),
        ([{"name": r"(a)\1"}], "Go's syntax"),
        ([{"name": "((a{100}){100}){100}"}], "Go's syntax"),
        ([{"name": "a|" * limits.PATTERN_LENGTH}], "limit of 1,000 characters"),
        ([{"kind": "[" * 100_000}], "limit of 1,000 characters"),
        ([{"name": "a"}] * (limits.BUNDLE_PATTERNS + 1), "at most 1000"),
    ],
)
def test_a_pattern_that_cannot_be_bounded_is_an_error(patches, problem):
    with pytest.raises(InputErrors, match=rf"fleet.yaml:1: diff.comparePatches.*{problem}"):
        parse(FleetFile, Document({"diff": {"comparePatches": patches}}, "fleet.yaml", 1), [])


def test_a_stored_release_with_pythons_syntax_is_still_read():
    patch = {"name": "^(?!web)", "json_pointers": ["/data"]}
    stored = {"id": "", "settings": {"compare_patches": [patch]}, "objects": [config_map("db", "default")]}
    assert restore_release(stored).manifests[0].ignored == ("/data",)


def test_patterns_of_the_configuration_do_not_backtrack():
    url = f"https://{NAME}.example.org/{NAME}"
    assert not matches("https://" + BACKTRACKING, URL(url))
    assert not matches("https://.*/$", URL("https://" + "a." * 100_000 + "org/"))
    repo = GitRepo.model_validate({"metadata": {"name": "a"}, "spec": {"repo": url}})
    restriction = {"metadata": {"name": "a"}, "allowedRepoPatterns": [BACKTRACKING]}
    with pytest.raises(Restricted):
        check_repo(repo, [GitRepoRestriction.model_validate(restriction)])


def test_globs_do_not_backtrack_and_have_a_longest_length():
    assert not glob_matcher("*a" * 200 + "b", ".fleetignore")("a" * 4000)
    with pytest.raises(InputError, match=r"\.fleetignore:3: .* limit of 1,000 characters"):
        glob_matcher("[" * 100_000, ".fleetignore", 3)


def test_our_own_expressions_are_linear_on_long_lines():
    assert _keys_above("a:\n" + "-" * 500_000 + "!", 2) == ["a"]
    assert not Reference(kind="archive", url=URL("https://example.org/" + "1" * 500_000), path="").pinned


def test_a_strategic_merge_of_long_lists_is_linear():
    def pod(numbers):
        return {"apiVersion": "v1", "kind": "Pod", "env": [{"name": str(number)} for number in numbers]}

    assert strategic.merge(pod(range(20_000)), pod(range(10_000, 30_000))) == pod(range(30_000))


@pytest.mark.parametrize(
    "entry", ['"path": "self' + ".a" * 5000 + '"', '"path": "self.a", "value": ' + "9" * 30]
)
def test_an_override_that_no_object_could_hold_is_refused(entry):
    with pytest.raises(ValueError, match=r"more than 200 steps|JSON list"):
        parse_overrides("[{" + entry + "}]")


def test_cel_that_is_costly_to_compile_is_refused():
    with pytest.raises(ValueError, match="limits of a script"):
        cel.override_expression("[1]" + ".map(a, {a: a})" * 28)


def test_cel_that_is_costly_only_for_a_large_object_is_stopped_for_that_object():
    evaluate = cel.override_expression("self.steps.all(step, self.rows == self.rows)")
    assert evaluate({"steps": list(range(9000)), "rows": [list(range(300))] * 600}, False) is None
    assert evaluate({"steps": [1], "rows": [[1]]}, False) is True
