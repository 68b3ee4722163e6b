import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.errors import UsageError
from reconciler.sources.urls import default_name, is_url, normalise, parse, redact

IDENTITIES = {
    "github.com/Org/app": [
        "https://github.com/Org/app",
        "HTTPS://user:p%40ss@GitHub.com:443/Org/app.git/",
        "http://github.com:80//Org/app/",
        "ssh://git@github.com:22/Org/app.git",
        "git+ssh://git@github.com/Org/app.git",
        "ssh://git@ssh.github.com:443/Org/app.git",
        "git@github.com:Org/app.git",
        "github.com:/Org/app",
        "git://github.com:9418/Org/app",
    ],
    "github.com/org/app": ["https://github.com/org/app"],
    "host:8443/app": ["https://host:8443/app.git"],
    "[::1]/app": ["ssh://git@[::1]:22/app", "git@[::1]:app"],
    "dev.azure.com/org/My Project/_git/app": [
        "https://org@dev.azure.com/org/My%20Project/_git/app",
        "git@ssh.dev.azure.com:v3/org/My%20Project/app",
        "https://org.visualstudio.com/DefaultCollection/My%20Project/_git/app",
    ],
    "stash/scm/ops/app": ["https://stash/scm/ops/app.git", "ssh://git@stash:7999/ops/app.git"],
    "/srv/my app": ["/srv/my app/", "file:///srv/my%20app.git", "file://localhost/srv/my app/.git"],
}


@pytest.mark.parametrize(("identity", "url"), [(i, url) for i, urls in IDENTITIES.items() for url in urls])
def test_identity(identity, url):
    assert normalise(url) == identity


@pytest.mark.parametrize("text", ["/srv/app", "./a:b", "apps/web", ".", "/a/b@c:d", "app"])
def test_folders_are_not_urls(text):
    assert not is_url(text)


@pytest.mark.parametrize(
    "text", ["htps://host/x", "https:/host/x", "https//host/x", "oci:/host/x", "https:host"]
)
def test_a_mistyped_scheme_is_refused(text):
    with pytest.raises(UsageError, match="start it with https://"):
        is_url(text)


@pytest.mark.parametrize(
    "url",
    ["ssh://-oProxyCommand=x/a", "ssh://-l@host/a", "host:-u", "ssh://a%20b@host/a", "https:///a", "file://a/b",
     "https://host:x/a", "https://host/a\nb", "ssh://host/a%00b"],
)  # fmt: skip
def test_nothing_can_pass_for_an_option(url):
    with pytest.raises(UsageError):
        parse(url)


def test_a_relative_url_stays_a_path_on_the_same_host():
    assert str(parse("https://host/org/app").join("../../../other/x")) == "https://host/other/x"
    assert parse("git@host:org/app").join("../../--help").path == "./--help"


def test_names_and_redaction():
    assert default_name("git@host:org/app.git") == default_name("/srv/app/") == "app"
    assert redact("https://token@host/app.git?private_token=x") == "https://host/app.git"
    assert redact("git@host:org/app.git") == "git@host:org/app.git"
    assert redact("ssh://git@host:2222/app") == "ssh://git@host:2222/app"


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.sampled_from(["https://", "ssh://", "htps://", "https:/", ""]),
    *[st.text("1a/@:#?%[ ", max_size=3)] * 2,
)
def test_a_password_is_never_shown_however_it_is_written(scheme, before, after):
    url = f"{scheme}user:{before}hunter2{after}@host/app.git"
    assert "hunter2" not in redact(url)
    try:
        shown = f"{parse(url)} {parse(url)!r} {normalise(url)}"
    except UsageError as error:
        shown = str(error)
    assert "hunter2" not in shown


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.sampled_from(["https://", "file://", "git@", ""]), st.text("ab1/@:#?%[]. -", max_size=12))
def test_any_text_gives_an_identity_or_a_usage_error(start, rest):
    with contextlib.suppress(UsageError):
        assert normalise(start + rest)
