"""A CRD is a repository's input, so no schema may crash the checks or keep them busy."""

import time

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.data import encode
from reconciler.preview.openapi.built_in import built_in_violations, object_meta, versions
from reconciler.preview.openapi.check import Rule, violations
from reconciler.preview.openapi.schema import Schema
from reconciler.preview.origins import template_line
from tests.support import objects as o

KEYWORDS = [
    "type", "properties", "additionalProperties", "items", "required", "default", "enum", "pattern", "format",
    "minimum", "multipleOf", "maxLength", "nullable", "oneOf", "not", "x-kubernetes-list-type",
    "x-kubernetes-list-map-keys", "x-kubernetes-embedded-resource", "metadata", "name", "a",
]  # fmt: skip
WORDS = st.sampled_from([*KEYWORDS, "object", "array", "string", "integer", "map", "set", "ipv4", "("])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.just(0.5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=15,
)


def check(value, schema, judges_content=True):
    root = Schema({"type": "object", "properties": {"spec": schema}})
    return violations(encode({"spec": value}), root, object_meta(), judges_content=judges_content)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(JUNK, JUNK)
def test_judging_less_never_refuses_more(value, schema):
    assert check(value, schema) or not check(value, schema, judges_content=False)


def test_a_pattern_that_would_backtrack_is_matched_at_once():
    started = time.process_time()
    [found] = check("a" * 5000 + "!", {"type": "string", "pattern": "^(a+)+$"})
    assert found.rule is Rule.CONTENT
    assert time.process_time() - started < 1


def test_a_pattern_past_the_limits_decides_nothing():
    too_long = {"pattern": "a" * 2000}
    assert not check("b", too_long)
    assert not check("b", {"not": too_long})


def test_a_schema_that_multiplies_the_work_is_given_up():
    defaults = {"type": "object"}
    for _ in range(30):
        defaults = {
            "type": "object",
            "properties": {"a": {"type": "array", "default": [{}] * 9, "items": defaults}},
        }
    branches = {"type": "array", "items": {"anyOf": [{"minimum": n} for n in range(5000)]}}
    started = time.process_time()
    for value, schema in (({}, defaults), ([1] * 5000, branches)):
        assert [each.rule for each in check(value, schema)] == [Rule.TOO_COSTLY]
    assert time.process_time() - started < 2


def test_a_kind_that_only_older_servers_have_is_checked_and_called_retired():
    newest = versions()[0]
    api_version, kind = next(each for older in versions() for each in older.kinds if each not in newest.kinds)
    body = encode(o.manifest(api_version, kind, "a", colour="red"))
    found = built_in_violations(api_version, kind, body, judges_content=True)
    assert [each.rule for each in found] == [Rule.UNKNOWN_FIELD, Rule.RETIRED]


def test_a_line_of_a_template_is_given_only_as_far_as_it_is_certain():
    template = b"""\
kind: Service
spec:
  replicas: {{ .Values.a }}
---
kind: Deployment
spec:
  {{- if .Values.b }}
  replicas: {{ .Values.b }}
  {{- end }}
  env:
  - name: a
    value: {{ .Values.c }}
  - value: {{ .Values.d }}
  resources: {{- toYaml .Values.e | nindent 4 }}
"""
    paths = [("spec", "replicas"), ("spec", "env", 1, "value"), ("spec", "resources", "cpu"), ("metadata",)]
    assert [template_line(template, o.deployment("a"), at) for at in paths] == [8, 10, 14, None]
