"""Generated values outlast a new render."""

import base64
import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.kinds import Key
from reconciler.releases.generated import differ_only_in_generated, with_present_values
from tests.support import objects as o

seeded = settings(derandomize=True, deadline=None, max_examples=100)
PASSWORD = st.integers().map(lambda seed: hashlib.sha256(str(seed).encode()).hexdigest()[:24])
# Random words that share their start or end count as an edit, which is the safe mistake.
PASSWORDS = st.lists(PASSWORD, min_size=3, max_size=3, unique_by=(lambda p: p[0], lambda p: p[-1]))


def render(password, colour="red", suffix="fixed"):
    env = [{"name": "COLOUR", "value": colour}, {"name": "PASSWORD", "value": password}]
    return [
        o.secret("db", password=password, user="app"),
        o.secret("url", url=f"db://app:{password}@db"),
        o.config_map("encoded", token=base64.b64encode(password.encode()).decode()),
        o.deployment("web", container={"env": env, "envFrom": [{"configMapRef": {"name": f"c-{suffix}"}}]}),
        o.config_map(f"c-{suffix}"),
    ]


def by_key(objects):
    return {Key.of(obj): obj for obj in objects}


@seeded
@given(PASSWORDS, st.sets(st.integers(1, 4)), st.sampled_from(["red", "blue"]))
def test_every_copy_of_a_generated_value_stays_and_all_else_follows_the_chart(passwords, missing, colour):
    old, first, second = passwords
    present = [obj for index, obj in enumerate(render(old)) if index not in missing]

    merged = with_present_values(render(first, colour), render(second, colour), by_key(present))

    assert merged == render(old, colour)


@seeded
@given(PASSWORDS, st.sampled_from(["red", "blue"]))
def test_only_a_change_in_a_field_that_is_not_generated_counts_as_one(passwords, colour):
    old, first, second = passwords
    renders = render(first, colour, "one"), render(second, colour, "two")

    assert differ_only_in_generated(*renders, render(old, suffix="old")) == (colour == "red")


def test_a_reference_follows_an_object_that_has_a_new_random_name():
    first, second = render("a" * 12, suffix="one"), render("b" * 12, suffix="two")

    merged = with_present_values(first, second, by_key(render("c" * 12, suffix="old")))

    assert merged == render("c" * 12, suffix="one")


def test_a_value_is_found_by_name_in_a_list_that_a_webhook_has_added_to():
    present = render("c" * 12)[3:4]
    present[0]["spec"]["template"]["spec"]["containers"][0]["env"].insert(0, {"name": "PROXY", "value": "on"})

    assert with_present_values(render("a" * 12), render("b" * 12), by_key(present)) == render("c" * 12)


TEXTS = [
    ("db://app:{}@old/shop", "db://app:{}@new/shop"),
    ("db://app:{}@db", "db://admin:{}@db"),
    ("db://app:{}@db", "db://app:{}@db?sslmode=require"),
    ("cookie = {}\nlevel = info\n", "cookie = {}\nlevel = debug\n"),
    ("level = info\ncookie = {}\n", "level = info\nport = 80\ncookie = {}\n"),
    ("a: {0}\nhost: old\nb: {0}\n", "a: {0}\nhost: new\nb: {0}\n"),
]


@pytest.mark.parametrize(("before", "after"), TEXTS)
@seeded
@given(passwords=PASSWORDS)
def test_an_edit_beside_a_generated_word_is_seen_and_lands(before, after, passwords):
    def rendered(text, password):
        return [o.config_map("settings", text=text.format(password))]

    old, *new = passwords
    present = rendered(before, old)
    edited = [rendered(after, password) for password in new]

    assert differ_only_in_generated(*(rendered(before, password) for password in new), present)
    assert not differ_only_in_generated(*edited, present)
    assert with_present_values(*edited, by_key(present)) == rendered(after, old)


@pytest.mark.parametrize(
    "texts",
    [
        ("2027-01-02 12:00:01.123", "2027-01-02 12:00:01.456", "2026-12-31 08:30:00.789"),
        tuple(f"-----BEGIN X-----\n{lines}\n-----END X-----" for lines in ("a\nb", "a\nc", "d\ne")),
    ],
)
def test_a_time_or_a_certificate_is_kept_whole(texts):
    first, second, present = ([o.config_map("settings", text=text)] for text in texts)

    assert with_present_values(first, second, by_key(present)) == present
