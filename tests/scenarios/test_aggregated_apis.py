"""Kinds that an aggregated API serves, with storage that need not behave like kube-apiserver's."""

import asyncio

import pytest

from reconciler.kube.client import Client
from reconciler.kube.cluster import ApiServices
from reconciler.kube.credentials import Credentials
from reconciler.kube.kubeconfig import Address
from reconciler.sandbox.client import ApiError
from tests.support import objects as o
from tests.support.aggregated import aggregated_api
from tests.support.wait import until

CLAIM = {"argocd.argoproj.io/tracking-id": "shop:/Note:a/b"}
every_server = pytest.mark.parametrize("treatment", ["checked", "refused", "required to exist", "ignored"])


def test_the_mock_fails_and_recovers_with_its_objects(server, namespace):
    with aggregated_api(server) as api:
        path = server.path_of(api.note("a", namespace))
        server.apply(api.note("a", namespace, key="1"))
        api.fail()
        with pytest.raises(ApiError) as refusal:
            server.request("GET", path)
        assert refusal.value.status == 503
        api.recover()
        assert server.request("GET", path)["data"] == {"key": "1"}


@every_server
def test_an_object_is_created_repaired_changed_and_deleted(app, treatment):
    with aggregated_api(app.server, resource_version=treatment) as api:
        app.unconfine()
        app.commit(api.note("a", app.namespace, x="1", y="2"), api.note("b", app.namespace))
        app.run()
        app.delete(api.kind, "a")
        app.until_data("a", {"x": "1", "y": "2"}, api.kind)

        app.deploy(api.note("a", app.namespace, x="2"))
        assert app.get(api.kind, "a", "data") == {"x": "2"}
        until(lambda: app.get(api.kind, "b") is None)


@every_server
def test_an_object_that_another_tool_claims_is_left_as_it_is(app, treatment):
    with aggregated_api(app.server, resource_version=treatment) as api:
        theirs = app.server.apply(api.note("a", app.namespace, annotations=CLAIM, key="theirs"))

        assert "application shop" in app.sync(api.note("a", key="ours"), status=1)
        assert app.get(api.kind, "a") == theirs


@pytest.mark.parametrize("data", [{"key": "theirs"}, {"other": "theirs"}], ids=["conflicting", "compatible"])
def test_an_object_that_appears_between_the_read_and_the_apply_is_not_taken(app, data):
    with aggregated_api(app.server, resource_version="ignored") as api:
        theirs = api.note("a", app.namespace, annotations=CLAIM, **data)
        api.before_apply = lambda: app.server.apply(theirs)

        assert "application shop" in app.sync(api.note("a", key="ours"), status=1)
        live = app.get(api.kind, "a")
        assert live["data"] == data
        assert live["metadata"]["annotations"] == CLAIM
        assert "labels" not in live["metadata"]


def test_a_custom_resource_is_still_created_with_one_request(app):
    group = f"{app.namespace}.example.com"
    app.server.create(o.crd("Widget", group))
    until(lambda: app.server.get("APIService", f"v1.{group}"))
    until(lambda: "widgets" in app.server.kubectl("api-resources", f"--api-group={group}"))
    app.unconfine()
    mark = app.server.audit_mark()

    app.sync(*(o.manifest(f"{group}/v1", "Widget", name, app.namespace) for name in "abc"))

    requests = app.server.requests(mark)
    assert [r.verb for r in requests if r.resource == "widgets" and r.name] == ["patch"] * 3
    assert [r.verb for r in requests if r.resource == "apiservices"] == ["get"]


def test_without_the_right_to_read_api_services_only_built_in_groups_count_as_local(server, namespace):
    group = f"{namespace}.example.com"
    server.create(o.crd("Widget", group))
    until(lambda: server.get("APIService", f"v1.{group}"))

    async def local_apis(user):
        client = Client(Credentials(Address(paths=str(server.kubeconfig))), concurrency=1)
        api_services = ApiServices(client.impersonating(user), readable=True)
        found = [name for name in ("apps/v1", f"{group}/v1") if await api_services.is_local(name)]
        await client.close()
        return found

    assert asyncio.run(local_apis("")) == ["apps/v1", f"{group}/v1"]
    assert asyncio.run(local_apis("someone-without-rights")) == ["apps/v1"]
