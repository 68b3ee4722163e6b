"""Notifications from a real daemon to a server on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from reconciler.api.config import Notification
from reconciler.api.errors import ReconcilerError
from reconciler.api.identity import Identity
from reconciler.server.messages import compose
from reconciler.status.outcomes import Outcome
from tests.support import objects as o
from tests.support.bundles import Space, hook, raw
from tests.support.fleets import Fleet, document, gated
from tests.support.wait import until

KEY = "whsec_" + base64.b64encode(b"a signing key of some length").decode()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        kind = self.path.split("/")[1]
        status = self.server.refusals[kind].pop() if self.server.refusals.get(kind) else 201
        if status == 201:
            self.server.calls.append((kind, self.path, dict(self.headers), body))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.calls, server.refusals = [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_each_outcome_is_announced_once_across_retries_and_restarts(
    server, tmp_path, repo, daemon, receiver, cli
):
    fleet = Fleet(server, tmp_path, repo, {"one": {}, "two": {}, "three": {}})
    for kind in ("slack", "webhook", "github", "gitlab"):
        values = {
            "url": f"http://127.0.0.1:{receiver.server_port}/{kind}/private-path\n",
            "token": "private-token",
            "secret": KEY,
        }
        project = {"project": "acme/shop"} if kind.startswith("git") else {}
        fleet.extra += [
            document("Notification", kind, type=kind, secretName=kind, **project),
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": kind}, "stringData": values},
        ]
    fleet.write()

    def calls(kind):
        return [call[1:] for call in receiver.calls if call[0] == kind]

    def states(kind, commit):
        return [json.loads(body)["state"] for path, _, body in calls(kind) if path.endswith(commit)]

    def events():
        return [
            (each["type"], each["commit"]) for each in (json.loads(body) for *_, body in calls("webhook"))
        ]

    def until_told(count):
        until(lambda: len(calls("slack")) >= count and len(events()) >= count, describe=running.status)

    receiver.refusals = {"slack": [500], "webhook": [429]}
    first = repo.commit({"app/fleet.yaml": {}, "app/app.yaml": gated("1")})
    running = daemon("--config", fleet.path)
    running.until_state("app", "NotReady")
    until(lambda: states("github", first) and states("gitlab", first))
    fleet.heal("1")
    until_told(1)
    assert "is deployed and ready on 3 clusters" in json.loads(calls("slack")[0][2])["text"]
    _, headers, body = calls("webhook")[0]
    assert Webhook(KEY).verify(body, headers)["bundles"] == ["shop-app"]
    until(lambda: 'reconciler_notifications_total{result="sent"} 6' in running.metrics())
    log = running.log

    running.stop()
    running.start()
    running.until_state("app", "Ready")
    readme = repo.commit({"README.md": "Only words."})
    until(lambda: "success" in states("github", readme))

    unready = repo.commit({"app/app.yaml": gated("2")})
    until(lambda: states("gitlab", unready))
    broken = repo.commit({"app/app.yaml": o.config_map("app", **{"<!channel>": "x"})})
    until_told(2)
    text = json.loads(calls("slack")[1][2])["text"]
    assert "failed on 3 of 3 targets" in text
    assert "&lt;!channel&gt;" in text
    until(lambda: "failure" in states("github", broken))

    assert cli("rollback", "shop-app").returncode == 0
    until_told(3)
    assert events() == [("deployed", first), ("failed", broken), ("rolledBack", broken)]
    assert len(calls("slack")) == 3
    assert (states("github", first), states("gitlab", first)) == (
        ["pending", "success"],
        ["running", "success"],
    )
    assert states("gitlab", unready) == ["running", "canceled"]
    path, headers, _ = calls("github")[0]
    assert (path, headers["Authorization"]) == (
        f"/github/private-path/repos/acme/shop/statuses/{first}",
        "Bearer private-token",
    )
    path, headers, _ = calls("gitlab")[0]
    assert (path, headers["PRIVATE-TOKEN"]) == (
        f"/gitlab/private-path/projects/acme%2Fshop/statuses/{first}",
        "private-token",
    )
    assert "answered 500" in log
    assert "private-" not in log + running.log


@pytest.mark.parametrize(
    ("followed", "ref"),
    [({}, "main"), ({"branch": "release/1"}, "release/1"), ({"revision": "v1.0.0"}, "v1.0.0")],
)
def test_a_gitlab_status_names_the_ref_that_is_followed(
    followed, ref, server, tmp_path, repo, daemon, receiver
):
    fleet = Fleet(server, tmp_path, repo, {"one": {}})
    values = {"url": f"http://127.0.0.1:{receiver.server_port}/gitlab", "token": "t"}
    fleet.extra += [
        document("Notification", "lab", type="gitlab", secretName="lab", project="acme/shop"),
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "lab"}, "stringData": values},
    ]
    fleet.repo_spec.update(followed)
    fleet.write()
    repo.commit({"app/fleet.yaml": {}, "app/app.yaml": gated("1")})
    repo.git("branch", "release/1")
    repo.git("tag", "v1.0.0")

    def statuses():
        return [(each["state"], each.get("ref")) for each in (json.loads(call[3]) for call in receiver.calls)]

    daemon("--config", fleet.path)
    until(statuses)
    repo.git("checkout", "-b", "next")
    repo.commit({"app/app.yaml": gated("2")})
    fleet.repo_spec.pop("revision", None)
    fleet.repo_spec["branch"] = "next"
    fleet.write()
    until(lambda: len(statuses()) >= 3, describe=statuses)
    assert statuses() == [("running", ref), ("canceled", ref), ("running", "next")]


def composed(kind, repo_url, **secret):
    notification = Notification.model_validate(document("Notification", "n", type=kind, secretName="s"))
    repo = Identity(label="shop-1", workspace="default", name="shop", url=repo_url)
    outcome = Outcome(kind="deployed", commit="abc", summary="is deployed")
    return compose(notification, {key: value.encode() for key, value in secret.items()}, repo, outcome)


@pytest.mark.parametrize(
    ("kind", "repo_url", "api", "expected"),
    [
        ("github", "github.com/acme/shop", "", "https://api.github.com/repos/acme/shop/statuses/abc"),
        (
            "github",
            "git.example:2222/a/b",
            "https://git.example/api/v3/",
            "https://git.example/api/v3/repos/a/b/statuses/abc",
        ),
        ("gitlab", "gitlab.com/a/b/c", "", "https://gitlab.com/api/v4/projects/a%2Fb%2Fc/statuses/abc"),
        ("github", "other.example/acme/shop", "", None),
        ("gitlab", "/srv/shop", "", None),
    ],
)
def test_a_status_is_set_only_on_the_host_of_its_token(kind, repo_url, api, expected):
    message = composed(kind, repo_url, token="t", url=api)
    assert (message and str(message.url)) == expected


@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        ("slack", {}),
        ("slack", {"url": "private"}),
        ("webhook", {"url": "https://private.example"}),
        ("github", {"token": "private\nX: y"}),
    ],
)
def test_an_unusable_secret_is_named_and_not_quoted(kind, secret):
    with pytest.raises(ReconcilerError, match="Secret s ") as raised:
        composed(kind, "github.com/a/b", **secret)
    assert "private" not in str(raised.value)


def test_a_failed_post_delete_hook_is_announced(server, tmp_path, repo, daemon, receiver):
    fleet = Fleet(server, tmp_path, repo, {"one": {}})
    url = f"http://127.0.0.1:{receiver.server_port}/slack"
    fleet.extra = [
        document("Notification", "slack", type="slack", secretName="slack"),
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "slack"}, "stringData": {"url": url}},
    ]
    fleet.write()
    repo.commit(raw("app", hook("sweep", "post-delete"), o.config_map("app")) | raw("b", o.config_map("b")))
    daemon("--config", fleet.path).until_state("app", "Ready")

    repo.commit({"app": None})
    Space(server, fleet.namespaces["one"]).finish("sweep", failed=True)

    until(lambda: any(b"post-delete hook" in body for *_, body in receiver.calls))
