"""Objects that stay although they have left Git: by request, or because others need them."""

from tests.support import objects as o
from tests.support.app import OURS
from tests.support.bundles import raw
from tests.support.removals import ALLOW, ORPHAN, alive, held, owned_by, synced, waiting

KEEPING = [
    ORPHAN,
    {"eno.azure.io/deletion-strategy": "orphan"},
    {"helm.sh/resource-policy": "keep"},
    {"argocd.argoproj.io/sync-options": "Validate=false,Prune=false"},
    {"argocd.argoproj.io/sync-options": "Delete=false"},
    {"kustomize.toolkit.fluxcd.io/prune": "disabled"},
    {"kapp.k14s.io/delete-strategy": "orphan"},
    {"client.lifecycle.config.k8s.io/deletion": "detach"},
    {"cli-utils.sigs.k8s.io/on-remove": "keep"},
]


def test_keep_annotations_in_git_or_live_and_keep_resources_outlast_any_approval(cli, app, server, namespace):
    in_git = [o.config_map(f"git-{n}", annotations=each, key="value") for n, each in enumerate(KEEPING)]
    live = [o.config_map(f"live-{n}", key="value") for n in range(len(KEEPING))]
    kept = raw("kept", o.config_map("kept", key="value"), keepResources=True)
    app.repo.commit(raw("app", *in_git, *live, o.config_map("gone")) | kept | raw("rest", o.secret("rest")))
    app.cli("sync")
    for number, annotations in enumerate(KEEPING):
        app.patch("ConfigMap", f"live-{number}", {"metadata": {"annotations": annotations}})
    before = alive(server, "ConfigMap", namespace)

    app.repo.commit({"app": None, "kept": None})
    status = synced(cli, *app.source, "--approve")

    del before["gone"]
    assert alive(server, "ConfigMap", namespace) == before
    assert [target["bundle"] for target in status["targets"]] == ["repo-rest"]
    for left in server.list("ConfigMap", namespace):
        assert left["data"] == {"key": "value"} and OURS + "repo" not in left["metadata"].get("labels", {})


def test_an_object_that_something_else_has_taken_over_is_held(cli, app, server, namespace):
    anchor, names = o.config_map("anchor"), ("by-controller", "by-argo", "by-hand", "merely-owned")
    exported = o.secret("exported", annotations={"argocd.argoproj.io/tracking-id": "old:/Secret:a/b"})
    app.sync(anchor, exported, *map(o.secret, names))
    owners = owned_by(o.secret("any"), app.get("ConfigMap", "anchor"))["metadata"]["ownerReferences"]
    for name, metadata in {
        "by-controller": {"ownerReferences": owners},
        "by-argo": {"annotations": {"argocd.argoproj.io/tracking-id": "shop:/Secret:a/b"}},
        "by-hand": {"annotations": {ALLOW: "false"}},
        "merely-owned": {"ownerReferences": [owners[0] | {"controller": False}]},
    }.items():
        app.patch("Secret", name, {"metadata": metadata})

    app.commit(anchor)
    reasons = held(synced(cli, *app.source))

    assert reasons.keys() == set(names[:3]) == alive(server, "Secret", namespace).keys()
    assert reasons["by-controller"] == "it is controlled by ConfigMap anchor"
    app.cli("sync", "--approve")
    assert alive(server, "Secret", namespace) == {}


def test_a_crd_and_the_resources_of_its_users_survive_unless_the_bundle_opts_in(cli, app, server, namespace):
    app.unconfine()
    group, kinds = f"{namespace}.example.com", ("Held", "Opted", "Needed")
    in_git = o.manifest(f"{group}/v1", "Needed", "declared", namespace)
    opted = raw("opted", o.crd("Opted", group), o.crd("Needed", group), deleteCRDResources=True)
    app.repo.commit(raw("held", o.crd("Held", group)) | opted | raw("user", in_git))
    app.cli("sync")
    mine = server.create(o.manifest(f"{group}/v1", "Held", "mine", namespace))

    app.repo.commit({"held": None, "opted": None})
    status = synced(cli, *app.source)

    names = [f"{kind.lower()}s.{group}" for kind in kinds]
    assert [name in alive(server, "CustomResourceDefinition") for name in names] == [True, False, True]
    assert server.get(f"Held.{group}", "mine", namespace) == mine
    assert held(status).keys() == {names[0]}
    assert f"it still holds Needed {namespace}/declared" in waiting(status)[names[2]]


def test_a_resource_that_owns_a_volume_is_held(cli, app, server, namespace):
    group = f"{namespace}.example.com"
    app.unconfine()
    databases = [o.manifest(f"{group}/v1", "Database", name, namespace) for name in ("full", "empty")]
    app.sync(o.crd("Database", group), *databases)
    server.create(owned_by(o.pvc("data", namespace), app.get(f"Database.{group}", "full")))

    app.commit(o.crd("Database", group))

    reason = f"deleting it also deletes PersistentVolumeClaim {namespace}/data"
    assert held(synced(cli, *app.source)) == {"full": reason}
    assert alive(server, f"Database.{group}", namespace).keys() == {"full"}


def test_a_namespace_that_holds_another_bundles_object_survives_even_an_approval(cli, app, server, namespace):
    app.unconfine()
    shop = f"{namespace}-shop"
    rest = raw("rest", o.config_map("rest", namespace))
    first = raw("first", o.namespace(shop), o.config_map("first", shop))
    app.repo.commit(first | raw("second", o.secret("second", shop)) | rest)
    app.cli("sync")
    server.create(o.pvc("unmanaged", shop))

    app.repo.commit({"first": None})
    assert held(synced(cli, *app.source)) == {shop: "deleting this kind destroys data"}
    assert alive(server, "ConfigMap", shop) == {}
    assert f"still holds Secret {shop}/second" in held(synced(cli, *app.source, "--approve"))[shop]

    app.repo.commit({"second": None})
    assert shop in held(synced(cli, *app.source)) and shop in alive(server, "Namespace")
    app.cli("sync", "--approve")
    assert shop not in alive(server, "Namespace")


def test_delete_namespace_spares_data_kept_objects_and_bundles_that_opted_out(cli, app, server, namespace):
    app.unconfine()
    names = {case: f"{namespace}-{case}" for case in ("plain", "data", "kept", "undone", "labelled")}

    def bundle(case, **options):
        content = o.config_map("app", annotations=ORPHAN if case == "kept" else None)
        return raw(case, content, defaultNamespace=names[case], **options)

    files = raw("rest", o.config_map("rest", namespace))
    files |= bundle("labelled", namespaceLabels={"team": "a"}, namespaceAnnotations={"note": "b"})
    for case in ("plain", "data", "kept", "undone"):
        files |= bundle(case, deleteNamespace=True)
    app.repo.commit(files)
    app.cli("sync")
    server.create(o.pvc("unmanaged", names["data"]))
    app.repo.commit(bundle("undone"))
    assert waiting(synced(cli, *app.source)) == {}

    app.repo.commit(dict.fromkeys(names))
    reasons = held(synced(cli, *app.source))

    assert [case for case, name in names.items() if name not in alive(server, "Namespace")] == ["plain"]
    assert reasons.keys() == {names["data"], names["kept"]}
    assert "holds data" in reasons[names["data"]] and "asks to be kept" in reasons[names["kept"]]
    metadata = server.get("Namespace", names["labelled"])["metadata"]
    assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("a", "b")
    assert held(synced(cli, *app.source, "--approve")).keys() == {names["kept"]}
