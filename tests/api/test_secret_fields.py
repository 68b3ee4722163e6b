"""Only the fields that a secret flows into are hidden, wherever the server has moved or copied them."""

import base64
import hashlib

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.diff import field_changes, unified
from reconciler.api.secrecy import Decoys, Secrecy, secret_fields
from tests.support import objects as o
from tests.support.slips import leaked

OLD, NEW = "Xk3vPq9wLm2zRt7bNc5d", "Bn8sWe4yHj6uFg1aZq0p"
FORMS = {
    "plain": lambda text: text,
    "embedded": lambda text: f"postgres://ada:{text}@db:5432/shop",
    "encoded": lambda text: base64.b64encode(f"ada:{text}".encode()).decode(),
    "hashed": lambda text: hashlib.sha256(text.encode()).hexdigest(),
    "cut": lambda text: text[3:14],
    "reversed": lambda text: text[::-1],
}
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
# A template is a tree whose leaves are the names of forms, or public texts. A form's name may also be a key.
templates = st.recursive(
    st.sampled_from([*FORMS, "public", 80, True]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "value", "env", "plain", "cut"]), inner, max_size=3)
    ),
    max_leaves=12,
)


def filled(template, secret):
    if isinstance(template, dict):
        return {filled(key, secret): filled(item, secret) for key, item in template.items()}
    if isinstance(template, list):
        return [filled(item, secret) for item in template]
    return FORMS[template](secret) if template in FORMS else template


def reordered(value):
    """Returns the value as an admission webhook might leave it."""
    if isinstance(value, dict):
        return {key: reordered(item) for key, item in value.items()}
    return ["injected", *map(reordered, reversed(value))] if isinstance(value, list) else value


def rendered(template, secret, image, secrecy):
    def render(password):
        return o.manifest(
            "example.com/v1", "App", "web", spec={"image": image, "rest": filled(template, password)}
        )

    real = render(secret)
    secrecy.add(real, list(secret_fields(real, render(Decoys().in_place_of(secret)))))
    return real


@seeded
@given(templates, templates, st.sampled_from([OLD, NEW]), st.booleans())
def test_a_public_change_is_shown_and_no_form_of_a_secret_is(first, second, secret, moved):
    secrecy = Secrecy()
    before = rendered(first, OLD, "web:1", secrecy)
    after = rendered(second, secret, "web:2", secrecy)
    if moved:
        before = reordered(before) | {"copy": [filled(first, OLD)]}

    lines = unified(before, after, secrecy)
    changes = list(field_changes(before, after, secrecy))

    assert {"-  image: web:1", "+  image: web:2"} <= set(lines)
    assert ("spec.image", "web:1", "web:2") in changes
    shown = "\n".join([*lines, *map(str, changes)])
    assert not leaked(
        [form(text) for text in (OLD, NEW) for name, form in FORMS.items() if name != "embedded"], shown
    )


def test_a_secrets_labels_are_shown_unless_they_quote_its_data():
    def version(number, password):
        secret = o.secret("db", pw=password)
        secret["metadata"]["labels"] = {"chart": f"db-{number}"}
        secret["metadata"]["annotations"] = {"copy": f"the password is {password}"}
        return secret

    versions = version(1, OLD), version(2, NEW)
    secrecy = Secrecy()
    for each in versions:
        secrecy.add(each, ())

    assert list(field_changes(*versions, secrecy)) == [
        ("data.pw", "(hidden)", "(hidden)"),
        ("metadata.annotations.copy", "(hidden)", "(hidden)"),
        ("metadata.labels.chart", "db-1", "db-2"),
    ]


def test_a_key_that_a_slip_has_made_of_a_secret_value_is_hidden():
    values = {"user": "ada", f"password:{OLD}": None, NEW: None}
    real, decoy = (
        o.manifest("example.com/v1", "App", "web", spec=spec)
        for spec in (values, Decoys(is_known_key={"user"}.__contains__).in_place_of(values))
    )
    secrecy = Secrecy()
    secrecy.add(real, list(secret_fields(real, decoy)))

    lines = unified(None, real, secrecy)

    assert "+  user: (hidden)" in lines
    assert not leaked([OLD, NEW], "".join(lines))
