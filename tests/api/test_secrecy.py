"""The rule for what may be shown of a secret, and the pure outputs that follow it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.diff import field_changes, unified
from reconciler.api.errors import ReconcilerError
from reconciler.api.release import Settings, make_manifest, secrecy_of
from reconciler.api.secrecy import holds_secret, shown_path
from reconciler.kube.errors import ApiError
from reconciler.render.job import Rendered
from reconciler.render.objects import read_objects
from reconciler.render.release import finish
from tests.support import objects as o
from tests.support.slips import SLIPS, all_hidden, carriers, leaked

SECRET = "Xk3vPq9wLm2zRt7bNc5d"
BLOCK = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: db\nstringData:\n  pw: VALUE\n  user: ada\n"
seeded = settings(max_examples=600, derandomize=True, deadline=None, database=None)


def everything_shown(text):
    """What the errors, warnings and both kinds of diff say of a file, as the new side and as the old."""
    try:
        rendered = Rendered(objects=read_objects(text.encode(), "s.yaml"))
        release, shown = finish(rendered, (), Settings(), "fleet.yaml")
    except ReconcilerError as error:
        return str(error)
    for manifest in (*release.manifests, *release.hooks):
        versions = [manifest.parse(), o.secret("db", pw="other")]
        secrecy = secrecy_of(manifest, make_manifest(versions[1], Settings()))
        for before, after in (versions, reversed(versions)):
            shown += unified(before, after, secrecy)
            shown += [str(change.described()) for change in field_changes(before, after, secrecy)]
    return "\n".join(shown)


@pytest.mark.parametrize("carrier", ["raw", "data", "misspelt", "list", "wrapped", "hook", "federated"])
def test_no_slip_shows_its_secret(carrier):
    for slip in SLIPS:
        text = carriers(slip)[carrier]["s.yaml"].replace("NAME", "db").replace("VALUE", SECRET)
        assert not leaked([SECRET], everything_shown(text)), slip


@seeded
@given(
    st.sampled_from([BLOCK, BLOCK.replace("\n  pw: VALUE\n  user: ada", " {user: ada, pw: VALUE}")]),
    st.sampled_from([SECRET, f"{SECRET}==", f"a:{SECRET}", f"a {SECRET}", f"a,{SECRET}", f"*{SECRET}"]),
    st.data(),
)
def test_no_wrong_keystroke_shows_a_secret(text, secret, data):
    start = data.draw(st.integers(0, text.index("VALUE")))
    end = min(start + data.draw(st.integers(0, 2)), text.index("VALUE"))
    typed = data.draw(st.sampled_from(["", " ", "  ", "\n", "\n  ", "=", ":", ",", "#", "-", "{", '"', "x"]))

    edited = (text[:start] + typed + text[end:]).replace("VALUE", secret)

    assert not leaked([SECRET], everything_shown(edited))


def test_hidden_keys_stay_distinct_and_a_key_with_a_value_on_either_side_is_shown():
    before = {"data": {"emptied": "x", "a=1": "", "b=2": ""}}
    after = {"data": {"emptied": "", "b=2": "", "c=3": ""}}

    paths = [change.path for change in field_changes(before, after, all_hidden())]

    assert paths == ["data.(hidden key)", "data.(hidden key 3)", "data.emptied"]


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (o.manifest("v1", "Secert", "a", data={}), True),
        (o.manifest("example.com/v1", "Wrapper", "a", spec=[o.secret("b")]), True),
        (o.manifest("example.com/v1", "Reader", "a", spec={"from": {"kind": "Secret", "name": "b"}}), False),
        (o.config_map("a", kind="Secret"), False),
        (o.deployment("a"), False),
    ],
)
def test_what_counts_as_a_secret(obj, expected):
    assert holds_secret(obj) is expected


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("data[pw:a.b]", "data.(hidden key)"),
        (".data.lone", ".data.(hidden key)"),
        ("lone", "(hidden key)"),
        ("data[tls.crt]", "data[tls.crt]"),
        ("data.loner", "data.loner"),
    ],
)
def test_a_path_is_cut_at_its_first_hidden_key(path, shown):
    assert shown_path(path, {"data": {"pw:a.b": "x", "lone": "", "loner": "x"}}) == shown


def test_a_webhooks_own_reason_and_causes_are_withheld():
    status = {
        "message": f'admission webhook "a.b" denied the request: namespaces "{SECRET}" not found',
        "reason": SECRET,
        "details": {"causes": [{"field": SECRET, "reason": SECRET}]},
    }

    shown = ApiError(403, json.dumps(status).encode()).discreet()

    assert shown.startswith('HTTP 403; admission webhook "a.b" denied the request (')
    assert not leaked([SECRET], shown)
