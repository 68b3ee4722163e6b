"""A deletion is judged by all that it takes along, and what is still in use goes last."""

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, raw
from tests.support.fleets import Fleet, document
from tests.support.removals import ALLOW, ORPHAN, alive, held, owned_by, synced, waiting, with_metadata
from tests.support.wait import until

STAYS = o.config_map("stays")


def define(server, kind, group):
    server.apply(o.crd(kind, group))
    until(lambda: kind in server.kubectl("api-resources", "--api-group", group))


@pytest.mark.parametrize("custom", [True, False])
def test_an_object_that_owns_a_volume_at_any_depth_is_held(custom, cli, app, server, namespace):
    group = f"{namespace}.example.com"
    define(server, "Store", group)
    root = o.manifest(f"{group}/v1", "Store", "root") if custom else o.config_map("root")
    app.sync(STAYS, root, o.deployment("web"))

    def create(obj, owner):
        return server.create(owned_by(obj, owner))

    owner = server.request("GET", server.path_of(with_metadata(root, namespace=namespace)))
    for step in ("middle", "lower"):
        owner = create(o.service_account(step, namespace), owner)
    create(o.pvc("data", namespace), owner)
    pod = o.manifest("v1", "Pod", "web", namespace, spec={"containers": [{"name": "a", "image": "a"}]})
    create(o.pvc("ephemeral", namespace), create(pod, app.get("Deployment", "web")))
    app.commit(STAYS)

    assert held(synced(cli, *app.source)) == {
        "root": f"deleting it also deletes PersistentVolumeClaim {namespace}/data"
    }
    assert app.get("Deployment", "web") is None


def test_a_resource_whose_finalizer_destroys_something_is_held(cli, repo, fresh_server):
    server = fresh_server()
    cascading = {"finalizers": ["resources-finalizer.argocd.argoproj.io"]}
    cases = [
        ("bucket", "s3.aws.upbound.io", "Bucket", {}, {"forProvider": {}}, True),
        (
            "orphaned",
            "s3.aws.upbound.io",
            "Bucket",
            {},
            {"forProvider": {}, "deletionPolicy": "Orphan"},
            False,
        ),
        ("claim", "platform.example.com", "Queue", {}, {"compositionRef": {"name": "aws"}}, True),
        ("workload", "cluster.x-k8s.io", "Cluster", {}, {}, True),
        ("postgres", "postgresql.cnpg.io", "Cluster", {}, {}, True),
        ("opted-in", "postgresql.cnpg.io", "Cluster", {"annotations": {ALLOW: "true"}}, {}, False),
        ("cascading", "argoproj.io", "Application", cascading, {}, True),
        ("plain", "argoproj.io", "Application", {}, {}, False),
        ("pruning", "kustomize.toolkit.fluxcd.io", "Kustomization", {}, {"prune": True}, True),
        ("leaving", "kustomize.toolkit.fluxcd.io", "Kustomization", {}, {"prune": False}, False),
    ]
    approved = {"annotations": {"api-approved.kubernetes.io": "unapproved, a test"}}
    definitions = [o.crd(kind, group, **approved) for group, kind in {case[1:3] for case in cases}]
    resources = [
        with_metadata(o.manifest(f"{group}/v1", kind, name, spec=spec), **metadata)
        for name, group, kind, metadata, spec, _ in cases
    ]
    source = (repo.url, "--kubeconfig", server.kubeconfig)
    repo.commit(raw("definitions", *definitions) | raw("app", STAYS, *resources))
    synced(cli, *source)
    mark = server.audit_mark()

    repo.commit(raw("app", STAYS))

    assert held(synced(cli, *source)).keys() == {case[0] for case in cases if case[-1]}
    deleted = {request.name for request in server.writes(mark) if request.verb == "delete"}
    assert deleted == {case[0] for case in cases if not case[-1]}
    assert cli("plan", repo.path, "--base", "HEAD~1").stdout.count("destroys data") == 6


def test_an_interpreter_says_which_objects_of_a_kind_hold_data(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"one": {}})
    group = f"{fleet.namespaces['one']}.example.com"
    define(server, "Cache", group)
    target = {"apiVersion": f"{group}/v1", "kind": "Cache"}
    fleet.extra = [document("Interpreter", "cache", target=target, holdsData="self.spec.durable")]
    fleet.write()
    caches = [o.manifest(f"{group}/v1", "Cache", str(d).lower(), spec={"durable": d}) for d in (True, False)]
    repo.commit({"app.yaml": [STAYS, *caches]})
    synced(cli, "--config", fleet.path)

    repo.commit({"app.yaml": [STAYS]})

    assert held(synced(cli, "--config", fleet.path)).keys() == {"true"}


@pytest.mark.parametrize("depends_on", [[{"name": "operator", "acceptedStates": ["NotReady"]}], []])
def test_an_operator_outlasts_its_resources_in_another_bundle(depends_on, app, server, namespace):
    app.unconfine()
    group = f"{namespace}.example.com"
    store = o.manifest(f"{group}/v1", "Store", "x", namespace)
    operator = raw("operator", o.crd("Store", group), o.deployment("operator", namespace), name="operator")
    stays = raw("stays", o.config_map("stays", namespace))
    app.repo.commit(operator | raw("store", store, dependsOn=depends_on) | stays)
    running, path = app.start(), f"/apis/{group}/v1/namespaces/{namespace}/stores/x"
    running.until_state("store", "Ready")

    def set_finalizers(finalizers):
        patch = f'{{"metadata": {{"finalizers": {finalizers}}}}}'
        app.kubectl("patch", f"stores.{group}", "x", "--type=merge", "--patch", patch)

    set_finalizers('["example.com/clean-up"]')
    app.repo.commit({"operator": None, "store": None})
    until(lambda: "deletionTimestamp" in server.request("GET", path)["metadata"])
    until(lambda: f"Store {namespace}/x to go" in waiting(running.status()).get("operator", ""))
    assert app.get("Deployment", "operator")

    set_finalizers("null")
    until(lambda: app.get("Deployment", "operator") is None, describe=running.status)


def test_a_bundle_that_another_still_depends_on_is_held(cli, app):
    app.repo.commit(raw("db", o.config_map("db")) | raw("web", STAYS, dependsOn=[{"name": "repo-db"}]))
    app.cli("sync")

    app.repo.commit({"db": None})
    assert held(synced(cli, *app.source)) == {"db": "bundle repo-web still depends on its bundle"}

    app.repo.commit(raw("web", STAYS))
    assert held(synced(cli, *app.source)) == {} and app.get("ConfigMap", "db") is None


def mounting(name):
    return {"envFrom": [{"configMapRef": {"name": name}}]}


def test_an_old_config_map_outlasts_the_pods_that_mount_it(app, server, namespace):
    def version(name):
        return o.config_map(name), o.deployment("web", container=mounting(name))

    space = Space(server, namespace)
    app.commit(*version("old"), o.config_map("unused"))
    running = app.start()
    space.make_ready("web")
    app.until("Ready")
    containers = [{"name": "app", "image": "nginx", **mounting("old")}]
    server.create(o.manifest("v1", "Pod", "web-1", namespace, spec={"containers": containers}))

    app.commit(*version("new"))
    until(lambda: "to be ready" in waiting(running.status()).get("old", ""), describe=running.status)
    until(lambda: alive(server, "ConfigMap", namespace).keys() == {"old", "new"})
    space.make_ready("web")
    until(lambda: "web-1 still uses it" in waiting(running.status()).get("old", ""), describe=running.status)
    assert held(running.status()) == {}

    app.delete("Pod", "web-1")
    app.until("Ready")
    assert space.names("ConfigMap") == {"new"}


def test_a_config_map_that_a_foreign_pod_mounts_is_held(cli, app, server, namespace):
    app.sync(STAYS, o.config_map("shared"))
    containers = [{"name": "app", "image": "nginx", **mounting("shared")}]
    server.create(o.manifest("v1", "Pod", "foreign", namespace, spec={"containers": containers}))

    app.commit(STAYS)

    assert held(synced(cli, *app.source)) == {"shared": f"Pod {namespace}/foreign still uses it"}
    assert held(synced(cli, *app.source, "--approve")) == {} and app.get("ConfigMap", "shared") is None


def pod(name, namespace, config_map):
    containers = [{"name": "app", "image": "nginx", **mounting(config_map)}]
    return o.manifest("v1", "Pod", name, namespace, spec={"containers": containers})


@pytest.mark.parametrize("annotations", [{ALLOW: "false"}, ORPHAN], ids=["held", "kept"])
def test_a_workload_that_outlasts_its_bundle_keeps_what_it_mounts(annotations, cli, app, server, namespace):
    web = o.deployment("web", container=mounting("settings"), annotations=annotations)
    app.repo.commit(raw("web", web, o.config_map("settings")) | raw("other", STAYS))
    app.cli("sync")
    server.create(pod("web-1", namespace, "settings"))

    app.repo.commit({"web": None})
    synced(cli, *app.source)

    assert app.get("Deployment", "web") and app.get("ConfigMap", "settings")
    assert held(synced(cli, *app.source, "--approve")) == {} and app.get("ConfigMap", "settings") is None


def test_a_pod_that_goes_with_a_removed_resource_needs_no_approval(cli, app, server, namespace):
    group = f"{namespace}.example.com"
    define(server, "Shop", group)
    app.sync(STAYS, o.config_map("settings"), o.manifest(f"{group}/v1", "Shop", "x"))
    owner = server.request("GET", f"/apis/{group}/v1/namespaces/{namespace}/shops/x")
    between = server.create(owned_by(o.service_account("between", namespace), owner))
    server.create(owned_by(pod("x-0", namespace, "settings"), between))

    app.commit(STAYS)
    status = synced(cli, *app.source)

    assert held(status) == {} and waiting(status) == {"settings": f"Pod {namespace}/x-0 still uses it"}


def test_delete_hooks_wait_for_an_object_that_a_foreign_pod_mounts(cli, app, server, namespace):
    hooks = [
        o.config_map(event, annotations={"helm.sh/hook": event}) for event in ("pre-delete", "post-delete")
    ]
    app.repo.commit(raw("app", *hooks, o.config_map("shared")) | raw("other", STAYS))
    app.cli("sync")
    server.create(pod("foreign", namespace, "shared"))

    app.repo.commit({"app": None})

    assert held(synced(cli, *app.source)).keys() == {"shared"}
    assert alive(server, "ConfigMap", namespace).keys() == {"shared", "stays"}


def test_an_operators_delete_hook_waits_for_its_resources(cli, app, server, namespace):
    app.unconfine()
    group = f"{namespace}.example.com"
    farewell = o.config_map("farewell", namespace, annotations={"helm.sh/hook": "pre-delete"})
    store = o.manifest(f"{group}/v1", "Store", "x", namespace)
    operator = raw("operator", o.crd("Store", group), o.deployment("operator", namespace), farewell)
    stores = raw("store", with_metadata(store, annotations={ALLOW: "false"}))
    app.repo.commit(operator | stores | raw("stays", o.config_map("stays", namespace)))
    synced(cli, *app.source)

    app.repo.commit({"operator": None, "store": None})

    assert "x" in held(synced(cli, *app.source))
    assert app.get("Deployment", "operator") and app.get("ConfigMap", "farewell") is None


def test_a_dependant_that_declares_the_namespace_of_its_dependency_leaves_with_it(
    cli, app, server, namespace
):
    app.unconfine()
    shop = {"defaultNamespace": f"{namespace}-shop"}
    web = raw("web", o.config_map("web"), deleteNamespace=True, dependsOn=[{"name": "db"}], **shop)
    other = raw("other", o.config_map("other", namespace))
    app.repo.commit(web | raw("db", o.config_map("db"), name="db", **shop) | other)
    synced(cli, *app.source)

    app.repo.commit({"web": None, "db": None})
    synced(cli, *app.source)

    assert server.get("ConfigMap", "db", f"{namespace}-shop") is None


def test_a_namespace_outlasts_an_object_in_git_that_cannot_be_updated(cli, app, server, namespace):
    app.unconfine()
    shop = f"{namespace}-shop"
    space = o.manifest("v1", "Namespace", shop)
    app.repo.commit(raw("space", with_metadata(space, annotations={ALLOW: "true"})))
    app.repo.commit(raw("web", o.service("web", shop)))
    synced(cli, *app.source)

    app.repo.commit({"space": None} | raw("web", o.service("web", shop, port=0)))
    for options in ((), ("--approve",)):
        cli("sync", *app.source, *options)

    assert "deletionTimestamp" not in server.get("Namespace", shop)["metadata"]
