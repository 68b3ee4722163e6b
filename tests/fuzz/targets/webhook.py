"""The check of a webhook's signature, and the parsers of each host's payload.

An input is header lines, an empty line, and the body.
"""

import json

from reconciler.sources import webhooks
from tests.sources.reading import git_repo
from tests.sources.test_webhooks import CALLS, call

TOKENS = [
    b"payload=", b"%22", b"ssh://", b"git@", b"file://", b"[::1]", b":443", b"\\u0000", b"\\ud800", b"\\u2100",
    b"refs/tags/", b"null", b"[]", b"{}", b"Basic ", b"Webhook-Signature: v1,", b".visualstudio.com/",
]  # fmt: skip
_KEYS = ("token", "github", "gitlab", "gogs", "bitbucket", "azure-username", "azure-password")
_UNKNOWN_TO_THE_SENDER = dict.fromkeys(_KEYS, b"whsec_bm90IGluIGFueSBzZWVkIG9mIHRoZSBmdXp6ZXI=")
_REPOS = [git_repo("https://host/org/app", branch="main"), git_repo("git@host:org/app", revision="1.x")]


def seeds():
    for provider in CALLS:
        headers, body = call(provider)
        lines = "".join(f"{name}: {value}\n" for name, value in headers.items()).encode()
        yield lines + b"\n" + body
    yield b"X-GitHub-Event: push\n\npayload=" + json.dumps(CALLS["github"][1]).replace('"', "%22").encode()


def run(data):
    head, _, body = data.partition(b"\n\n")
    lines = (
        line.partition(": ") for line in head.decode(errors="surrogateescape").split("\n")
    )  # As aiohttp does.
    headers = {name: value for name, _, value in lines}
    assert not webhooks.verify(headers, body, _UNKNOWN_TO_THE_SENDER)
    if push := webhooks.pushed(headers, body):
        assert push.repositories
        for repo in _REPOS:
            push.concerns(repo)
