"""`managedFields` entries that name an old version of a CRD do not stop applies."""

import base64
import shutil

import pytest

from reconciler.kube import fields
from reconciler.sandbox.client import ApiError
from tests.support import objects as o
from tests.support.chart_servers import AUTHORITY, ChartServer
from tests.support.wait import until

TEXT = {"type": "string"}
OLD_FIELDS = dict.fromkeys(("port", "extra", "theirs", "also", "applied", "fix"), TEXT)
NEW_FIELDS = OLD_FIELDS | {"policy": TEXT | {"default": "deny"}}


class Gates:
    """A kind with the versions v1beta1 and v1, which are alike until `change` is called."""

    def __init__(self, app):
        self._app = app
        self.group = f"{app.namespace}.example.com"
        self.kind = f"Gate.{self.group}"
        self._definition = o.crd("Gate", self.group, versions=("v1", "v1beta1"))
        self._new, self._old = self._definition["spec"]["versions"]
        self._new["schema"] = self._old["schema"] = self._schema(OLD_FIELDS)
        app.server.apply(self._definition)
        until(lambda: "gates" in app.server.kubectl("api-resources", f"--api-group={self.group}"))

    def gate(self, version, namespace=None, **spec):
        return o.manifest(f"{self.group}/{version}", "Gate", "a", namespace, spec=spec)

    def patch(self, version, manager, patch, subresource=""):
        path = self._app.server.path_of(self.gate(version, self._app.namespace)) + subresource
        headers = {"Content-Type": "application/merge-patch+json"}
        self._app.server.request("PATCH", path, patch, params={"fieldManager": manager}, headers=headers)

    def change(self, how):
        """Returns once a plain apply fails."""
        if how == "removed":
            self._definition["spec"]["versions"].remove(self._old)
        else:
            self._new["schema"] = self._schema(NEW_FIELDS)
            self._old["served"] = how != "unserved"
        self._app.server.apply(self._definition)
        until(self._apply_fails)

    def convert_by(self, url, *, serves_old):
        """Returns once a plain apply fails, for a conversion webhook that does not work."""
        client = {"url": url, "caBundle": base64.b64encode(AUTHORITY.certificate).decode()}
        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": client}
        self._definition["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
        self._old["served"] = serves_old
        self._app.server.apply(self._definition)
        until(self._apply_fails)

    def delete(self):
        """Other tests share the server, and should not meet a kind that cannot be converted."""
        self._definition["spec"]["conversion"] = {"strategy": "None"}
        self._app.server.apply(self._definition)
        self._app.server.delete("CustomResourceDefinition", f"gates.{self.group}")

    def spec(self):
        spec = self._app.get(self.kind, "a", "spec")
        return {name: value for name, value in spec.items() if name != "policy"}

    def owned_by(self, manager):
        entries = fields.entries(self._app.get(self.kind, "a"))
        return fields.union(fields.of(entry) for entry in entries if entry["manager"] == manager)

    def _apply_fails(self):
        probe = self.gate("v1", self._app.namespace)
        options = {"fieldManager": "probe", "dryRun": "All"}
        headers = {"Content-Type": "application/apply-patch+yaml"}
        try:
            self._app.server.request(
                "PATCH", self._app.server.path_of(probe), probe, params=options, headers=headers
            )
        except ApiError as error:
            return error.status == 500
        return False

    @staticmethod
    def _schema(properties):
        parts = {"spec": {"type": "object", "properties": properties}}
        parts["status"] = {"type": "object", "properties": {"phase": TEXT}}
        return {"openAPIV3Schema": {"type": "object", "properties": parts}}


@pytest.fixture
def gates(app):
    kind = Gates(app)
    yield kind
    kind.delete()


every_change = pytest.mark.parametrize("how", ["new default", "unserved", "removed"])


@every_change
def test_a_commit_moves_to_the_new_version_and_every_manager_keeps_its_fields(app, gates, how, tmp_path):
    app.sync(gates.gate("v1beta1", port="1", extra="x"))
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})
    gates.patch("v1", "operator", {"spec": {"also": "x"}})
    gates.patch("v1beta1", "operator", {"status": {"phase": "Up"}}, "/status")
    app.server.apply(gates.gate("v1beta1", app.namespace, applied="x"), manager="applier")
    owned = [gates.owned_by(manager) for manager in ("operator", "applier")]
    gates.change(how)

    app.commit(gates.gate("v1", port="2"))
    mark = app.server.audit_mark()
    lines = app.cli("diff", status=1).splitlines()
    shown = [line for line in lines if line.startswith(("- ", "+ "))]
    assert sorted(shown) == ['+  port: "2"', "-  extra: x", '-  port: "1"']
    assert app.server.writes(mark) == []
    app.cli("sync")

    assert gates.spec() == {"port": "2", "theirs": "x", "also": "x", "applied": "x"}
    assert [gates.owned_by(manager) for manager in ("operator", "applier")] == owned
    app.assert_quiet(tmp_path)


@every_change
def test_an_unchanged_object_with_someone_elses_old_entry_is_right_after_the_state_is_lost(
    app, gates, how, state_dir
):
    app.sync(gates.gate("v1", port="1"))
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})
    gates.change(how)
    shutil.rmtree(state_dir)

    app.cli("diff")
    assert "repaired" not in app.cli("sync")
    assert gates.spec() == {"port": "1", "theirs": "x"}
    assert gates.owned_by("operator") == {"f:spec": {"f:theirs": {}}}


@every_change
@pytest.mark.parametrize("drifts_first", [True, False])
def test_drift_is_repaired(app, gates, how, drifts_first):
    app.sync(gates.gate("v1", port="1"))
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})
    if drifts_first:
        gates.patch("v1beta1", "kubectl-edit", {"spec": {"port": "9"}})
    gates.change(how)
    if drifts_first:
        assert '+  port: "1"' in app.cli("diff", status=1)
    app.run()
    if not drifts_first:
        gates.patch("v1", "kubectl-edit", {"spec": {"port": "9"}})

    until(lambda: gates.spec() == {"port": "1", "theirs": "x"}, describe=gates.spec)
    app.until("Ready")


@pytest.mark.parametrize("how", ["new default", "removed"])
def test_adoption_keeps_the_old_entries_of_others(app, gates, how):
    app.server.create(gates.gate("v1beta1", app.namespace, port="1", extra="x"), manager="helm")
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})
    gates.change(how)

    app.commit(gates.gate("v1", port="1"))
    assert "-  extra: x" in app.cli("diff", status=1)
    app.cli("sync")

    assert gates.spec() == {"port": "1", "theirs": "x"}
    assert gates.owned_by("operator") == {"f:spec": {"f:theirs": {}}}


def test_a_committed_hand_edit_goes_in_the_commit_that_changes_the_version(app, gates):
    app.sync(gates.gate("v1beta1", port="1"))
    gates.patch("v1beta1", "kubectl-edit", {"spec": {"fix": "x", "theirs": "x"}})
    app.sync(gates.gate("v1beta1", port="1", fix="x"))
    gates.change("removed")

    app.sync(gates.gate("v1", port="1"))

    assert gates.spec() == {"port": "1", "theirs": "x"}
    assert gates.owned_by("kubectl-edit") == {"f:spec": {"f:theirs": {}}}


def test_a_broken_webhook_migrates_only_a_version_that_is_no_longer_served(app, gates, tmp_path):
    app.sync(gates.gate("v1", port="1"))
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})
    with ChartServer(tmp_path) as no_webhook:
        gates.convert_by(no_webhook.url, serves_old=True)
        before = app.get(gates.kind, "a")
        assert "conversion webhook" in app.sync(gates.gate("v1", port="2"), status=1)
        assert app.get(gates.kind, "a") == before

        gates.convert_by(no_webhook.url, serves_old=False)
        app.cli("sync")
        assert gates.spec() == {"port": "2", "theirs": "x"}
        assert gates.owned_by("operator") == {"f:spec": {"f:theirs": {}}}


def test_the_fields_of_others_stay_after_the_server_has_discarded_every_entry(app, gates):
    app.sync(gates.gate("v1", port="1"))
    gates.patch("v1", "operator", {"spec": {"theirs": "x"}, "metadata": {"managedFields": [{}]}})
    app.server.apply(gates.gate("v1", app.namespace, applied="x"), manager="applier")

    app.sync(gates.gate("v1", port="1", extra="x"))
    app.sync(gates.gate("v1", extra="x"))

    assert gates.spec() == {"extra": "x", "theirs": "x", "applied": "x"}


def test_entries_stay_while_conversion_works_or_the_manifest_is_at_fault(app, gates):
    app.sync(gates.gate("v1beta1", port="1"))
    gates.patch("v1beta1", "operator", {"spec": {"theirs": "x"}})

    app.sync(gates.gate("v1", port="2"))
    assert ".spec.typo: field not declared" in app.sync(gates.gate("v1", typo="2"), status=1)

    entries = fields.entries(app.get(gates.kind, "a"))
    assert [e["apiVersion"] for e in entries if e["manager"] == "operator"] == [f"{gates.group}/v1beta1"]
