"""Situations in which nothing moved, nothing was said, or something was half done."""

import json
import threading

import pytest

from tests.support import objects as o
from tests.support.app import OURS
from tests.support.bundles import raw
from tests.support.fleets import Fleet, document
from tests.support.gateway import gateway
from tests.support.removals import synced
from tests.support.wait import until


def dead_webhook(resources, failure_policy="Fail"):
    """Its Service does not exist, so the API server fails the call without making one."""
    rule = {
        "apiGroups": ["*"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": resources,
    }
    webhook = {
        "name": "dead.example.com",
        "clientConfig": {"service": {"name": "absent", "namespace": "default"}},
        "rules": [rule],
        "failurePolicy": failure_policy,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    return o.manifest(
        "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "dead", webhooks=[webhook]
    )


def until_refused(server, obj):
    probe = ("create", "--dry-run=server", "--namespace", "default", "-f", "-")
    until(lambda: not server.kubectl(*probe, input=json.dumps(obj), check=False))


def test_an_object_that_is_deleted_before_its_creation_is_answered_comes_back(app, server):
    struck = threading.Event()

    def delete_at_birth(method, path, status):
        if status == 201 and "/configmaps/app" in path and not struck.is_set():
            struck.set()
            app.delete("ConfigMap", "app")
            # The repair of a later deletion shows that the watch has passed on this one.
            app.delete("ConfigMap", "witness")
            until(lambda: app.get("ConfigMap", "witness"))

    app.repo.commit(raw("witness", o.config_map("witness")))
    with gateway(server, delete_at_birth) as kubeconfig:
        app.run("--kubeconfig", kubeconfig)
        app.repo.commit(raw("app", o.config_map("app")))

        until(lambda: struck.is_set() and app.until("Ready") and app.get("ConfigMap", "app"))


def test_a_token_secret_is_created_after_its_account(app, server):
    def token(name):
        secret = o.secret(name, annotations={"kubernetes.io/service-account.name": name})
        return secret | {"type": "kubernetes.io/service-account-token"}

    names = [f"user-{number}" for number in range(10)]
    delay = o.config_map("first", annotations={"helm.sh/hook": "pre-install"})
    late = raw("z", delay, o.service_account("far"))
    app.repo.commit(raw("a", *map(token, [*names, "far"]), *map(o.service_account, names)) | late)
    mark = server.audit_mark()

    app.cli("sync")

    order = [(request.resource, request.name) for request in server.writes(mark)]
    for name in [*names, "far"]:
        assert order.index(("serviceaccounts", name)) < order.index(("secrets", name))


@pytest.mark.parametrize("fix", [dead_webhook(["*"], "Ignore"), None], ids=["changed", "removed"])
def test_a_commit_mends_our_own_webhook_although_that_blocks_the_ledger(fix, daemon, repo, fresh_server):
    server = fresh_server()
    repo.commit({"app.yaml": o.config_map("app"), "webhook.yaml": dead_webhook(["*"])})
    running = daemon(repo.url, "--kubeconfig", server.kubeconfig)
    running.until_state("repo", "Ready")
    until_refused(server, o.secret("probe"))

    repo.commit({"new.yaml": o.config_map("new")})
    assert "cannot write the ledger" in running.until_state("repo", "ErrApplied")["message"]
    assert server.get("ValidatingWebhookConfiguration", "dead")["webhooks"][0]["failurePolicy"] == "Fail"

    running.until_state("repo", "Ready", repo.commit({"webhook.yaml": fix}))
    assert server.get("ConfigMap", "new", "default")


def test_an_unreachable_webhook_is_logged_and_waited_out(cli, daemon, repo, fresh_server):
    server = fresh_server()
    source = (repo.url, "--kubeconfig", server.kubeconfig)
    server.create(dead_webhook(["configmaps"]))
    until_refused(server, o.config_map("probe"))
    repo.commit({"app.yaml": o.config_map("app")})
    running = daemon(*source)
    until(lambda: "failed calling webhook" in running.log)
    running.stop()
    mark = server.audit_mark()

    def mend_after_many_attempts():
        until(lambda: sum(request.code == 500 for request in server.requests(mark)) > 4, 60)
        server.delete("ValidatingWebhookConfiguration", "dead")

    mender = threading.Thread(target=mend_after_many_attempts)
    mender.start()
    done = cli("sync", *source, "--wait", "--timeout", "90s")
    mender.join()

    assert done.returncode == 0 and "will be tried again" in done.stderr


def test_a_forced_namespace_gets_its_labels(cli, repo, server, namespace):
    name = f"{namespace}-shop"
    repo.commit(raw("app", o.config_map("app"), namespace=name, namespaceLabels={"team": "a"}))

    synced(cli, repo.url)

    assert server.get("Namespace", name)["metadata"]["labels"]["team"] == "a"


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"namespaceLabels": {"team": "a"}}, ""),
        ({"namespaceLabels": {"pod-security.kubernetes.io/enforce": "privileged"}}, "pod-security"),
        ({"deleteNamespace": True}, "deleteNamespace"),
    ],
)
def test_a_tenant_may_label_its_namespace_but_not_weaken_it(
    options, refused, cli, repo, server, namespace, tmp_path
):
    repo.commit(raw("app", o.config_map("app"), **options))
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(document("GitRepo", "shop", repo=repo.url, targetNamespace=namespace)))

    done = cli("sync", "--config", config)

    labels = server.get("Namespace", namespace)["metadata"]["labels"]
    assert done.returncode == bool(refused) and refused in done.stderr
    assert (OURS + "repo" in labels) == ("team" in labels) == (not refused)


def test_a_refused_configuration_changes_nothing_and_stays_refused(daemon, repo, make_repo, server, tmp_path):
    fleet, other = Fleet(server, tmp_path, repo, {"one": {}}), make_repo("other")
    repo.commit({"app.yaml": o.config_map("app", version="1")})
    other.commit({"app.yaml": o.config_map("other")})
    running = daemon("--config", fleet.path)
    running.until_state("shop", "Ready")
    everywhere = [{"clusterSelector": {}}]

    fleet.repo_spec = {"paused": True}
    fleet.extra = [
        document("GitRepo", "folder", repo=str(other.path), branch="main", targets=everywhere),
        document("GitRepo", "valid", repo=other.url, targets=everywhere),
    ]
    fleet.write()
    until(lambda: "plain folder" in running.status()["configError"])
    running.until_state("shop", "Ready", repo.commit({"app.yaml": o.config_map("app", version="2")}))
    assert "plain folder" in running.status()["configError"] and fleet.get("one", "other") is None

    del fleet.extra[0]
    fleet.write()
    until(lambda: fleet.get("one", "other") and not running.status()["configError"])


def test_changing_one_ignored_value_leaves_the_others_as_they_are(app):
    options = {"diff": {"comparePatches": [{"kind": "ConfigMap", "jsonPointers": ["/data/a", "/data/b"]}]}}
    app.commit(o.config_map("app", a="git", b="git"), options=options)
    app.cli("sync")
    app.patch("ConfigMap", "app", {"data": {"a": "live", "b": "live"}})

    app.sync(o.config_map("app", a="edited", b="git"))

    assert app.get("ConfigMap", "app", "data") == {"a": "edited", "b": "live"}
