"""A chart's `crds/` are updated and never deleted, and a bundle says when one of them stays stale."""

import json
import subprocess

import pytest

from reconciler.api.data import dig
from tests.scenarios.test_upgrade import first_release  # noqa: F401
from tests.support import objects as o
from tests.support.bundles import Space, chart, hook, raw, until_message
from tests.support.chart_servers import chart_files, under
from tests.support.charts import PASSWORD, config_map_if, serves
from tests.support.removals import synced
from tests.support.wait import until

KIND = "CustomResourceDefinition"


class Gadgets:
    """A kind in a group of the test's own, and charts that ship it."""

    def __init__(self, app, cli):
        app.unconfine()
        self.app, self.server, self._cli = app, app.server, cli
        self.group = f"{app.namespace}.example.org"

    def crd(self, *fields, kind="Gadget", versions=("v1",), **metadata):
        crd = o.crd(kind, self.group, versions=versions, **metadata)
        spec = {"type": "object", "properties": {name: {"type": "string"} for name in fields}}
        for version in crd["spec"]["versions"]:
            version["schema"] = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
        return crd

    def gadget(self, name, *fields, version="v1", **metadata):
        spec = dict.fromkeys(fields, "set")
        return o.manifest(f"{self.group}/{version}", "Gadget", name, spec=spec, **metadata)

    def chart(self, folder, shipped, *objects, fleet=None, **helm):
        options = {"defaultNamespace": self.app.namespace, "helm": {"releaseName": folder, **helm}}
        templates = {"all": [o.config_map(folder), *objects]}
        return chart(folder, templates, files={"crds/all.yaml": shipped}, fleet=options | (fleet or {}))

    def sync(self, files, *arguments, status=0):
        """Returns each bundle's state and message, by its folder."""
        self.app.repo.commit(files)
        targets = synced(self._cli, *self.app.source, *arguments, status=status)["targets"]
        return {t["bundle"].rpartition("-")[2]: (t["state"], t["message"]) for t in targets}

    def diff(self):
        done = self._cli("diff", *self.app.source, "-o", "json")
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)["differences"]

    def live(self, plural="gadgets"):
        return self.server.get(KIND, f"{plural}.{self.group}")

    def fields(self, plural="gadgets"):
        schema = self.live(plural)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        return set(dig(schema, "properties", "spec", "properties"))

    def writes(self, mark):
        return [r for r in self.server.writes(mark) if r.resource == "customresourcedefinitions"]


@pytest.fixture
def gadgets(app, cli):
    return Gadgets(app, cli)


def test_crds_are_updated_before_hooks_and_objects_and_outlast_the_chart(gadgets, app, cli, server):
    def version(*fields):
        early = gadgets.gadget("early", *fields, annotations={"helm.sh/hook": "pre-install,pre-upgrade"})
        objects = gadgets.gadget("one", *fields), gadgets.gadget(fields[-1], *fields), early
        files = gadgets.chart("shop", gadgets.crd(*fields), *objects, fleet={"deleteCRDResources": True})
        part = gadgets.crd(*fields, kind="Part", annotations={"helm.sh/hook": "crd-install"})
        return files | under("shop/charts/sub", chart_files({"crds/part.yaml": part}, name="sub"))

    assert gadgets.sync(version("size")) == {"shop": ("Ready", "")}
    app.repo.commit(version("size", "colour"))
    differences = gadgets.diff()
    assert {each["name"] for each in differences} >= {"one", "colour", f"gadgets.{gadgets.group}"}
    assert not any(each["note"] for each in differences)

    mark = server.audit_mark()
    assert gadgets.sync({}) == {"shop": ("Ready", "")}
    written = [r.resource for r in server.writes(mark) if r.resource != "secrets"]
    assert written[:2] == ["customresourcedefinitions"] * 2
    assert gadgets.fields() == gadgets.fields("parts") == {"size", "colour"}
    for name in ("one", "early"):
        assert app.get(f"Gadget.{gadgets.group}", name, "spec", "colour") == "set"
    assert gadgets.diff() == []

    mark = server.audit_mark()
    gadgets.sync({"shop/templates/more.yaml": o.config_map("more"), "shop/charts": None})
    assert [r.name for r in gadgets.writes(mark)] == [f"parts.{gadgets.group}"]  # It only loses our marks.
    assert cli("uninstall", app.namespace, "--approve", "--yes").returncode == 0
    assert not app.get("ConfigMap", "more")
    assert all("deletionTimestamp" not in gadgets.live(plural)["metadata"] for plural in ("gadgets", "parts"))


def test_create_and_skip_merge_like_other_options_and_keep_a_password(gadgets, app):
    def version(mode, *fields):
        customized = {"targetCustomizations": [{"clusterSelector": {}, "helm": {"crds": mode}}]}
        files = gadgets.chart("shop", gadgets.crd(*fields), fleet=customized, crds="Create")
        asks = config_map_if(serves(f"{gadgets.group}/v1/Gadget"), "served")
        return files | {"shop/templates/db.yaml": PASSWORD, "shop/templates/asks.yaml": asks}

    space = Space(app.server, app.namespace)
    gadgets.sync(version("Skip", "size"))
    assert gadgets.live() is None and not space.get("ConfigMap", "served")
    password = space.secret("db")

    gadgets.sync(version("Create", "size"))
    app.server.apply(gadgets.crd("other"))
    assert gadgets.sync({}) == {"shop": ("Ready", "")} and gadgets.fields() == {"other"}
    gadgets.sync(version("Update", "size"))
    assert gadgets.fields() == {"size"} and space.secret("db") == password


def test_bundles_that_ship_one_crd_all_deploy_and_only_one_writes_it(gadgets, app, cli, server):
    old, new = gadgets.crd("size"), gadgets.crd("size", "colour")
    farewell = o.config_map("farewell", annotations={"helm.sh/hook": "post-delete"})
    after_b = {"dependsOn": [{"name": f"{app.namespace}-b"}]}
    first = gadgets.chart("a", old, farewell, fleet=after_b) | gadgets.chart(
        "b", old, gadgets.gadget("b", "size")
    )
    assert gadgets.sync(first) == {"a": ("Ready", ""), "b": ("Ready", "")}
    assert cli("validate", *app.source).returncode == 0

    mark = server.audit_mark()
    state, message = gadgets.sync(gadgets.chart("b", new))["b"]
    assert state == "Modified" and "lacks the chart's spec.colour in v1" in message
    assert f"belongs to bundle {app.namespace}-a" in message and gadgets.writes(mark) == []
    assert [(each["action"], each["note"] in message) for each in gadgets.diff()] == [("keep", True)]

    assert gadgets.sync({"a": None})["b"] == ("Ready", "")
    assert gadgets.fields() == {"size", "colour"} and app.get("ConfigMap", "farewell")

    newest = gadgets.crd("size", "colour", "weight")
    user = gadgets.chart("b", new, gadgets.gadget("b", "weight"))
    assert gadgets.sync(raw("crds", newest) | user) == {"b": ("Ready", ""), "crds": ("Ready", "")}
    assert gadgets.live()["metadata"]["annotations"]["reconciler.gitops/bundle"].endswith("-crds")

    states = gadgets.sync(raw("crds", newest | {"spec": newest["spec"] | {"scope": "Cluster"}}), status=1)
    assert states["crds"][0] == "ErrApplied" and states["b"][0] == "Ready" and states["b"][1]


def test_a_crd_of_another_repository_is_taken_only_once_that_lets_go(gadgets, app, cli, make_repo, server):
    other = make_repo("other")
    other.commit(gadgets.chart("theirs", gadgets.crd("size")))
    synced(cli, other.url, "--name", f"{app.namespace}-other")
    app.repo.commit(gadgets.chart("shop", gadgets.crd("size", "colour"), takeOwnership=True))

    target = app.run(state="Modified")
    assert f"of repository {app.namespace}-other" in target["message"] and not target["held"]
    assert app.get("ConfigMap", "shop") and gadgets.fields() == {"size"}

    assert cli("uninstall", f"{app.namespace}-other", "--yes").returncode == 0
    app.until("Ready")
    assert gadgets.fields() == {"size", "colour"}
    server.apply(gadgets.crd("size"), "kubectl")
    until(lambda: gadgets.fields() == {"size", "colour"})


def test_crds_that_other_tools_manage_are_named_and_not_written(gadgets, app, server):
    flux = {"helm.toolkit.fluxcd.io/name": "theirs", "helm.toolkit.fluxcd.io/namespace": "flux-system"}
    release = {"meta.helm.sh/release-name": "theirs", "meta.helm.sh/release-namespace": app.namespace}
    server.create(
        o.secret("sh.helm.release.v1.theirs.v1", app.namespace, labels={"owner": "helm", "name": "theirs"})
    )
    claims = {
        "Flux": ("helm-controller", {"labels": flux}),
        "Argo": ("argocd-controller", {}),
        "Helm": ("helm", {"annotations": release}),
        "Lifecycle": ("catalog", {"labels": {"olm.managed": "true"}}),
        "Pulumi": ("pulumi", {"labels": {"app.kubernetes.io/managed-by": "Pulumi"}}),
    }
    for kind, (manager, metadata) in claims.items():
        server.create(gadgets.crd("size", kind=kind, **metadata), manager=manager)
    server.create(gadgets.crd("size", "colour", "weight", kind="Newer"), manager="kubectl")
    crds = [gadgets.crd("size", "colour", kind=kind) for kind in (*claims, "Newer")]
    mark = server.audit_mark()

    assert gadgets.sync(gadgets.chart("shop", crds), "--approve")["shop"][0] == "Modified"
    notes = {each["name"].partition("s.")[0].title(): each["note"] for each in gadgets.diff()}
    assert [kind for kind in claims if kind not in notes[kind]] == []
    assert "seems to be newer" in notes["Newer"] and gadgets.writes(mark) == []

    assert gadgets.sync(gadgets.chart("shop", crds, takeOwnership=True)) == {"shop": ("Ready", "")}
    assert gadgets.fields("argos") == gadgets.fields("newers") == {"size", "colour"}


def test_approving_a_takeover_covers_the_crds_that_the_same_tool_has(gadgets, app, server):
    flux = {"helm.toolkit.fluxcd.io/name": "shop", "helm.toolkit.fluxcd.io/namespace": "flux-system"}
    server.create(gadgets.crd("size", labels=flux), manager="helm-controller")
    server.create(o.config_map("shop", app.namespace, labels=flux), manager="helm-controller")

    assert gadgets.sync(gadgets.chart("shop", gadgets.crd("size", "colour")), "--approve") == {
        "shop": ("Ready", "")
    }
    assert gadgets.fields() == {"size", "colour"}


def test_a_crd_from_helm_install_costs_no_write_until_it_changes(gadgets, app, server, environment):
    app.repo.commit(gadgets.chart("shop", gadgets.crd("size")))
    install = ["helm", "install", "shop", app.repo.path / "shop", "--namespace", app.namespace]
    subprocess.run(install, env=environment(), check=True, capture_output=True, timeout=90)
    mark = server.audit_mark()

    assert gadgets.sync({}, "--approve") == {"shop": ("Ready", "")}
    assert gadgets.writes(mark) == [] and gadgets.diff() == []
    assert gadgets.sync(gadgets.chart("shop", gadgets.crd("colour"))) == {"shop": ("Ready", "")}
    assert gadgets.fields() == {"colour"}


def test_a_stored_version_is_dropped_only_after_its_migration(gadgets, app, server):
    app.repo.commit(gadgets.chart("shop", gadgets.crd("size", versions=("v1beta1",))))
    app.run()
    app.repo.commit(gadgets.chart("shop", gadgets.crd("size", versions=("v1", "v1beta1"))))
    app.until("Ready")

    app.repo.commit(gadgets.chart("shop", gadgets.crd("size"), o.config_map("next")))
    assert "drops v1beta1" in app.until("Modified")["message"] and app.get("ConfigMap", "next")
    assert len(gadgets.live()["spec"]["versions"]) == 2

    server.patch(
        KIND, f"gadgets.{gadgets.group}", None, {"status": {"storedVersions": ["v1"]}}, subresource="status"
    )
    app.until("Ready")
    assert len(gadgets.live()["spec"]["versions"]) == 1


def test_sync_does_not_wait_for_a_version_that_a_stale_crd_lacks(gadgets, server):
    server.create(gadgets.crd("size", versions=("v1beta1",)), manager="argocd-controller")
    files = gadgets.chart("shop", gadgets.crd("size", versions=("v1", "v1beta1")), gadgets.gadget("one"))
    state, message = gadgets.sync(files, status=1)["shop"]
    assert state == "ErrApplied" and "lacks the chart's version v1" in message


def test_a_refused_crd_holds_the_release_and_a_rollback_leaves_crds_alone(gadgets, app):
    def version(crd, *objects):
        return gadgets.chart("shop", crd, *objects, atomic=True)

    good = version(gadgets.crd("size"))
    app.repo.commit(good)
    app.run()

    app.repo.commit(version(gadgets.crd("size", scope="Cluster"), o.config_map("never")))
    until_message(app.daemon, "shop", "rolled back, because CustomResourceDefinition")
    assert not [r for r in app.server.writes() if (r.namespace, r.name) == (app.namespace, "never")]

    app.repo.commit(version(gadgets.crd("size", "colour"), hook("migrate", "pre-upgrade")))
    Space(app.server, app.namespace).finish("migrate", failed=True)
    until_message(app.daemon, "shop", "rolled back, because the pre-upgrade hook")
    assert gadgets.fields() == {"size", "colour"}

    app.repo.commit(good)
    app.until("Ready")
    until(lambda: gadgets.fields() == {"size"})


def test_the_first_releases_ledger_gets_its_stale_crds_updated(first_release, gadgets, app, cli):  # noqa: F811
    frozen = {"reconciler.gitops/disable-updates": "true", "reconciler.gitops/deletion-strategy": "orphan"}
    for fields in (["size"], ["size", "colour"]):
        template = gadgets.crd(*fields, kind="Frozen", annotations=frozen)
        migration = o.config_map("migration", annotations={"helm.sh/hook": "pre-upgrade,post-upgrade"})
        app.repo.commit(
            gadgets.chart("shop", gadgets.crd(*fields), template, migration)
            | {"shop/templates/db.yaml": PASSWORD}
        )
        assert cli("sync", *app.source, env=first_release).returncode == 0
    assert gadgets.fields() == {"size"}
    mark = app.server.audit_mark()

    assert gadgets.sync({}) == gadgets.sync({}) == {"shop": ("Ready", "")}

    assert (gadgets.fields(), gadgets.fields("frozens")) == ({"size", "colour"}, {"size"})
    written = {r.name for r in app.server.writes(mark) if not r.name.startswith("reconciler-ledger-")}
    assert written == {f"gadgets.{gadgets.group}"}
