"""An object that moves within Git is handed over, and never recreated."""

from tests.support import objects as o
from tests.support.app import OURS
from tests.support.bundles import raw
from tests.support.removals import alive, held, synced


def holder(app, kind, name):
    return app.get(kind, name, "metadata", "annotations", OURS + "bundle")


def deletions(server, mark):
    return [request.name for request in server.writes(mark) if request.verb == "delete"]


def test_objects_follow_a_renamed_folder_and_move_between_bundles_in_either_direction(app, server):
    a, z, up, down = map(o.config_map, ("a", "z", "up", "down"))
    app.repo.commit(raw("apps/db", o.pvc("db"), o.service("db")) | raw("a", a, down) | raw("z", z, up))
    app.cli("sync")
    mark = server.audit_mark()

    app.repo.commit(raw("a", a, up) | raw("z", z, down))
    app.repo.move("apps/db", "data/db")
    app.cli("sync", "--approve")

    assert deletions(server, mark) == []
    assert holder(app, "PersistentVolumeClaim", "db") == holder(app, "Service", "db") == "repo-data-db"
    assert (holder(app, "ConfigMap", "up"), holder(app, "ConfigMap", "down")) == ("repo-a", "repo-z")


def test_an_object_that_moves_to_a_failing_bundle_waits_for_it(cli, app, server, namespace):
    a, b, moving = map(o.config_map, ("a", "b", "moving"))
    app.repo.commit(raw("a", a, moving, o.config_map("unrelated")) | raw("b", b))
    app.cli("sync")
    uid = app.uid("ConfigMap", "moving")

    app.repo.commit(raw("a", a) | raw("b", b, moving) | {"b/broken.yaml": "kind: [\n"})
    assert (
        "may have moved to bundle repo-b" in held(synced(cli, *app.source, "--approve", status=1))["moving"]
    )
    assert alive(server, "ConfigMap", namespace).keys() == {"a", "b", "moving"}

    app.repo.commit({"b/broken.yaml": None})
    assert held(synced(cli, *app.source)) == {}
    assert (app.uid("ConfigMap", "moving"), holder(app, "ConfigMap", "moving")) == (uid, "repo-b")


def test_a_new_api_version_or_a_namespace_that_does_not_count_is_the_same_object(cli, app, server, namespace):
    app.unconfine()
    group = f"{namespace}.example.com"
    target = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
        "maxReplicas": 3,
    }
    crds = o.crd("Widget", group, versions=("v1", "v2")), o.crd("Tenant", group, scope="Cluster")

    def files(version, tenant_namespace):
        autoscaler = o.manifest(
            f"autoscaling/{version}", "HorizontalPodAutoscaler", "web", namespace, spec=target
        )
        widget = o.manifest(f"{group}/{version}", "Widget", "web", namespace)
        return raw("app", autoscaler, widget, o.manifest(f"{group}/v1", "Tenant", "shop", tenant_namespace))

    app.repo.commit(raw("crds", *crds) | files("v1", "one"))
    app.cli("sync")
    mark = server.audit_mark()

    app.repo.commit(files("v2", "other"))
    assert held(synced(cli, *app.source)) == {} and deletions(server, mark) == []

    app.repo.commit({"app": None})
    app.cli("sync")
    assert sorted(deletions(server, mark)) == ["shop", "web", "web"]
