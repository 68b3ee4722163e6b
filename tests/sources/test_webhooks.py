import base64
import hmac
import json
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.sources.webhooks import pushed, verify
from tests.sources.reading import git_repo
from tests.support.git_servers import basic

MAIN = "refs/heads/main"
HUB = {"ref": MAIN, "repository": {"html_url": "https://host/Org/App", "ssh_url": "git@ssh.host:Org/App.git"}}
LAB = {"ref": MAIN, "project": {"web_url": "https://host/org/app"}}
CLOUD = {
    "push": {"changes": [{"new": {"type": "tag", "name": "x"}}, {"new": {"type": "branch", "name": "main"}}]},
    "repository": {"links": {"html": {"href": "https://host/org/app"}}},
}
SERVER = {
    "changes": [{"ref": {"id": MAIN}, "refId": MAIN}],
    "repository": {"links": {"clone": [{"name": "ssh", "href": "ssh://git@host:2222/org/app.git"}]}},
}
OLD_SERVER = SERVER | {"repository": {"slug": "app", "project": {"key": "ORG"}}}
AZURE = {
    "eventType": "git.push",
    "resource": {"refUpdates": [{"name": MAIN}], "repository": {"remoteUrl": "https://host/org/app"}},
}

# Headers, payload, and the key of the Secret.
CALLS = {
    "github": ({"X-GitHub-Event": "push", "X-Hub-Signature-256": "sha256={hmac}"}, HUB, "github"),
    "gitlab": ({"X-Gitlab-Event": "Push Hook", "X-Gitlab-Token": "{key}"}, LAB, "gitlab"),
    "gitlab system": (
        {"X-Gitlab-Event": "System Hook", "X-Gitlab-Token": "{key}"},
        LAB | {"event_name": "push"},
        "gitlab",
    ),
    "gogs": ({"X-Gogs-Event": "push", "X-Gogs-Signature": "{hmac}"}, HUB, "gogs"),
    "gitea": (
        {"X-Gitea-Event": "push", "X-GitHub-Event": "push", "X-Gitea-Signature": "{hmac}"},
        HUB,
        "gogs",
    ),
    "cloud by uuid": ({"X-Event-Key": "repo:push", "X-Hook-UUID": "{key}"}, CLOUD, "bitbucket"),
    "cloud": (
        {"X-Event-Key": "repo:push", "X-Hook-UUID": "1234", "X-Hub-Signature": "sha256={hmac}"},
        CLOUD,
        "bitbucket",
    ),
    "server": (
        {"X-Event-Key": "repo:refs_changed", "X-Hub-Signature": "sha256={hmac}"},
        SERVER,
        "bitbucket-server",
    ),
    "old server": ({"X-Event-Key": "repo:refs_changed", "Authorization": "{login}"}, OLD_SERVER, "token"),
    "azure": ({"Authorization": "{login}"}, AZURE, "azure-password"),
}


def call(provider, key="s3cret"):
    headers, payload, _ = CALLS[provider]
    body = json.dumps(payload).encode()
    values = {
        "key": key,
        "hmac": hmac.digest(key.encode(), body, "sha256").hex(),
        "login": basic("hook", key),
    }
    return {name: value.format(**values) for name, value in headers.items()}, body


@pytest.mark.parametrize("provider", CALLS)
def test_only_a_sender_who_knows_the_secret_is_believed(provider):
    for name in (CALLS[provider][2], "token"):
        secret = {name: b"s3cret\n", "azure-username": b"hook"}
        assert verify(*call(provider), secret)
        assert not verify(*call(provider, "wrong"), secret)
        assert not verify(*call(provider, ""), secret)
        assert not verify(*call(provider, ""), secret | {name: b""})
        assert not verify(*call(provider, ""), secret | {name: b"\n"})
        assert not verify({}, b"", secret)
    assert not verify(*call(provider), {})


@pytest.mark.parametrize("provider", CALLS)
def test_a_push_concerns_its_repository_and_branch(provider):
    push = pushed(*call(provider))
    assert push.concerns(git_repo("https://user:password@host/org/app.git"))
    assert push.concerns(git_repo("git@host:org/app", branch="main"))
    assert not push.concerns(git_repo("https://host/org/app", branch="other"))
    assert not push.concerns(git_repo("https://host/org/app", revision="a" * 40))
    assert not push.concerns(git_repo("https://host/org/app2"))
    assert not push.concerns(git_repo("/org/app"))


def test_the_example_in_githubs_manual():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    headers = {"x-github-event": "push", "x-hub-signature-256": signature}
    assert verify(headers, b"Hello, World!", {"github": b"It's a Secret to Everybody"})
    assert not verify(headers, b"Hello, World?", {"github": b"It's a Secret to Everybody"})
    assert not verify(headers, b"Hello, World!", {"gitlab": b"It's a Secret to Everybody"})


def test_azure_needs_the_user_too():
    assert not verify(*call("azure"), {"azure-username": b"other", "azure-password": b"s3cret"})


def test_gitlabs_signing_token():
    signature = base64.b64encode(hmac.digest(b"key", b"id.17.{}", "sha256")).decode()
    headers = {"X-Gitlab-Event": "Push Hook", "webhook-id": "id", "webhook-timestamp": "17"}
    headers["webhook-signature"] = f"v1,other v1,{signature}"
    secret = {"gitlab": b"whsec_" + base64.b64encode(b"key")}
    assert verify(headers, b"{}", secret) and not verify(headers, b"[]", secret)


def test_a_form_encoded_tag_concerns_those_who_follow_tags():
    body = urlencode({"payload": json.dumps(HUB | {"ref": "refs/tags/v1.2.0+a"})}).encode()
    push = pushed({"X-GitHub-Event": "push"}, body)
    specs = [{"revision": "v1.2.0+a"}, {"revision": "^1"}, {"revision": "v1.1.0"}, {}]
    assert [push.concerns(git_repo("git@ssh.host:org/app", **spec)) for spec in specs] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("headers", "payload"),
    [
        ({"X-GitHub-Event": "ping"}, HUB),
        ({"X-Gitlab-Event": "Merge Request Hook"}, LAB),
        ({"X-Gitlab-Event": "System Hook"}, LAB | {"event_name": "project_rename"}),
        ({"X-Event-Key": "diagnostics:ping"}, SERVER),
        ({}, AZURE | {"eventType": "git.pullrequest.created"}),
    ],
)
def test_other_events_are_not_pushes(headers, payload):
    assert pushed(headers, json.dumps(payload).encode()) is None


KEYS = st.sampled_from(["ref", "repository", "html_url", "links", "clone", "push", "changes", "new", "name"])
PAYLOADS = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(PAYLOADS.map(lambda payload: json.dumps(payload).encode()) | st.binary(), st.text())
def test_nonsense_is_neither_believed_nor_a_crash(body, header):
    headers = {"X-GitHub-Event": "push", "X-Hub-Signature-256": header, "Authorization": f"Basic {header}"}
    assert not verify(headers, body, {"token": b"s3cret"})
    push = pushed(headers, body)
    assert push is None or not push.concerns(git_repo("https://host/org/app"))
