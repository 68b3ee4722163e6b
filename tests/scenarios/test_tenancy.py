"""Accounts, restrictions, mappings, Deployers and discovery, on a real server."""

import uuid

import pytest
import yaml

from tests.support import objects as o
from tests.support.documents import document

_RBAC = "rbac.authorization.k8s.io/v1"


@pytest.fixture
def sync(cli, repo, tmp_path):
    def run(*documents, targets=({"clusterSelector": {}},), **spec):
        source = document("GitRepo", "shop", repo=repo.url, targets=list(targets), **spec)
        (tmp_path / "config.yaml").write_text(yaml.safe_dump_all([source, *documents]))
        return cli("sync", "--config", tmp_path / "config.yaml")

    return run


def grant(server, namespace, account, *resources):
    rules = [{"apiGroups": [""], "resources": list(resources), "verbs": ["*"]}]
    server.apply(o.manifest(_RBAC, "Role", account, namespace, rules=rules))
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": account}
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    server.apply(o.manifest(_RBAC, "RoleBinding", account, namespace, roleRef=role, subjects=subjects))


def test_the_gitrepos_account_binds_apply_values_from_lookup_and_prune(sync, repo, server, namespace, tools):
    grant(server, namespace, "weak", "configmaps")
    grant(server, namespace, "strong", "configmaps", "secrets")
    server.create(o.secret("private", namespace, data={"values.yaml": "key: hidden-value"}))
    cluster, strong = document("Cluster", "one", namespace=namespace), {"serviceAccount": "strong"}

    def chart(name, value, **helm):
        template = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{key: '{{{{ {value} }}}}'}}\n"
        return {
            f"{name}/Chart.yaml": {"apiVersion": "v2", "name": name, "version": "1.0.0"},
            f"{name}/templates/map.yaml": template,
            f"{name}/fleet.yaml": strong | {"helm": helm},
        }

    repo.commit(
        chart("values", ".Values.key", valuesFrom=[{"secretKeyRef": {"name": "private"}}])
        | chart("lookup", '(lookup "v1" "Secret" .Release.Namespace "private").kind')
        | {"raw/fleet.yaml": strong, "raw/all.yaml": [o.config_map("plain"), o.secret("made", key="x")]}
    )

    def present():
        maps = [name for name in ("values", "lookup", "plain") if server.get("ConfigMap", name, namespace)]
        return maps + (["made"] if server.get("Secret", "made", namespace) else [])

    assert sync(cluster, serviceAccount="weak").returncode == 1
    assert present() == ["plain"]

    limits = document("GitRepoRestriction", "limits") | {"allowedServiceAccounts": ["weak"]}
    assert "strong is not in allowedServiceAccounts" in sync(cluster, limits).stderr
    assert present() == ["plain"]

    assert sync(cluster).returncode == 0
    assert present() == ["values", "lookup", "plain", "made"]

    repo.commit({"raw/all.yaml": o.config_map("plain")})
    assert sync(cluster, serviceAccount="weak").returncode == 1
    assert "made" in present()


def test_a_mapping_reaches_another_workspace_within_the_restriction(sync, repo, server, namespace):
    selectors = {
        "bundleSelector": {"matchLabels": {"edge": "yes"}},
        "namespaceSelector": {"matchLabels": {"tier": "edge"}},
    }
    documents = [
        document("Cluster", "far", "edge", namespace=namespace),
        o.namespace("edge", labels={"tier": "edge"}),
        document("BundleNamespaceMapping", "edge") | selectors,
        document("GitRepoRestriction", "limits")
        | {"allowedTargetNamespaceSelector": {"matchLabels": {"open": "yes"}}},
    ]
    repo.commit(
        {
            "a/fleet.yaml": {"labels": {"edge": "yes"}},
            "a/a.yaml": o.config_map("a"),
            "b/b.yaml": o.config_map("b"),
        }
    )

    assert "needs a targetNamespace" in sync(*documents).stderr
    assert "allowedTargetNamespaceSelector" in sync(*documents, targetNamespace=namespace).stderr
    assert server.get("ConfigMap", "a", namespace) is None

    server.patch("Namespace", namespace, None, {"metadata": {"labels": {"open": "yes"}}})
    assert sync(*documents, targetNamespace=namespace).returncode == 0
    assert [bool(server.get("ConfigMap", name, namespace)) for name in "ab"] == [True, False]


def test_a_deployer_bounds_writes_and_deletions_and_waits_for_its_operator(sync, repo, server, namespace):
    def deployer(*verbs):
        operator = {"apiVersion": "v1", "kind": "ConfigMap", "namespace": namespace, "name": "operator"}
        capabilities = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": list(verbs)}]
        return document(
            "Deployer",
            "team",
            type="tenant",
            namespace=namespace,
            capabilities=capabilities,
            operatorRef=operator,
        )

    repo.commit({"a.yaml": [o.config_map("a"), o.config_map("b")]})
    assert "waits for ConfigMap operator" in sync(deployer("create", "patch")).stderr
    assert server.get("ConfigMap", "a", namespace) is None

    server.create(o.config_map("operator", namespace))
    assert sync(deployer("create", "patch")).returncode == 0
    marks = server.get("ConfigMap", "a", namespace)["metadata"]["annotations"]
    assert marks["core.hybridapp.io/hosting-deployer"] == "default/team"

    mark = server.audit_mark()
    for objects, problem in (
        ([o.config_map("a", new="x"), o.config_map("b"), o.service("web")], "may not create Service"),
        ([o.config_map("a"), o.config_map("b"), o.config_map("c", "default")], "outside namespace"),
        ([o.config_map("a")], "may not delete ConfigMap"),
    ):
        repo.commit({"a.yaml": objects})
        assert problem in sync(deployer("create", "patch")).stderr
    assert [write for write in server.writes(mark) if write.namespace != "reconciler-system"] == []

    assert sync(deployer("*")).returncode == 0
    assert server.get("ConfigMap", "b", namespace) is None


def test_deployers_as_targets_each_get_a_copy(sync, repo, server, state_dir):
    spaces = [
        server.create(o.namespace(f"team-{uuid.uuid4().hex[:8]}"))["metadata"]["name"] for _ in range(3)
    ]
    entries = [
        {"key": f"{space}/team", "spec": {"type": kind}} for space, kind in zip(spaces, "ttu", strict=True)
    ]
    offered = document("DeployerSet", "local", "local", deployers=entries) | {
        "apiVersion": "core.hybridapp.io/v1alpha1"
    }
    repo.commit({"fleet.yaml": {"placementRule": "teams"}, "a.yaml": o.config_map("a")})

    def copies():
        return [bool(server.get("ConfigMap", "a", space)) for space in spaces]

    assert sync(offered, document("PlacementRule", "teams", deployerType="t")).returncode == 0
    assert copies() == [True, True, False]

    repo.commit({"fleet.yaml": {"placementRule": "typo"}})
    assert sync(offered).returncode == 1
    assert copies() == [True, True, False]

    repo.commit({"fleet.yaml": {"placementRule": "teams"}})
    rule = document("PlacementRule", "teams", deployerType="t", targets=[{"namespace": spaces[1]}])
    assert sync(offered, rule).returncode == 0
    assert copies() == [False, True, False]


def test_discovered_objects_are_only_diffed_and_then_adopted_in_place(cli, server, namespace, tmp_path):
    labels, folder = {"app": "web"}, tmp_path / "shop"
    web = server.create(o.deployment("web", namespace))
    for name in ("part-1", "part-2"):
        part = o.config_map(name, namespace, labels=labels)
        owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": web["metadata"]["uid"]}
        server.create(part | {"metadata": part["metadata"] | {"ownerReferences": [owner]}})
    for obj in (
        o.service("web", namespace, labels=labels),
        o.secret("key", namespace, labels=labels, key="x"),
    ):
        server.create(obj)
    server.create(o.config_map("other", namespace))

    def discover():
        done = cli("discover", folder, "--namespace", namespace, "-l", "app=web")
        assert done.returncode == 0 and f"left out Secret {namespace}/key" in done.stderr

    discover()
    assert sorted(path.name for path in folder.rglob("*.yaml")) == [
        "deployment-web.yaml",
        "fleet.yaml",
        "service-web.yaml",
    ]
    service = yaml.safe_load((folder / namespace / "service-web.yaml").read_text())
    assert "status" not in service and "clusterIP" not in service["spec"] and "uid" not in service["metadata"]
    assert cli("discover", folder, "--namespace", namespace).returncode == 2

    mark, source = server.audit_mark(), (folder, "--namespace", namespace)
    done = cli("sync", *source)
    assert done.returncode == 0 and "only diffed" in done.stdout
    assert [write for write in server.writes(mark) if write.resource != "secrets"] == []
    assert "Deployment" in cli("diff", *source).stdout

    (folder / "fleet.yaml").write_text("discovery: completed\n")
    server.patch("Deployment", "web", namespace, {"spec": {"replicas": 5}})
    assert "has changed since it was exported" in cli("sync", *source).stderr

    server.patch("Deployment", "web", namespace, {"spec": {"replicas": 1}})
    address = server.get("Service", "web", namespace)["spec"]["clusterIP"]
    assert cli("sync", *source).returncode == 0
    adopted = server.get("Deployment", "web", namespace)
    assert (adopted["metadata"]["uid"], adopted["spec"]) == (web["metadata"]["uid"], web["spec"])
    assert "reconciler.gitops/repo" in adopted["metadata"]["labels"]
    assert server.get("Service", "web", namespace)["spec"]["clusterIP"] == address


def test_a_repository_cannot_write_the_daemons_own_records(cli, repo, server, namespace):
    ours = {"reconciler.gitops/instance": "reconciler"}
    before = server.create(o.config_map("reconciler-grants", namespace, labels=ours, holder="leader"))
    ops = [{"op": "add", "path": "/data/holder", "value": "me"}]
    patch = {"apiVersion": "v1", "kind": "ConfigMap", "ops": ops}
    attempts = {
        "own records": o.config_map("reconciler-grants", holder="me"),
        "own records; rename": o.manifest("reconciler.gitops/v1", "Patch", "reconciler-grants", patch=patch),
        "own ledgers and records": o.config_map("reconciler-decisions-1", labels=ours),
    }
    for words, attempt in attempts.items():
        repo.commit({"a.yaml": attempt})
        assert words in cli("sync", repo.url, "--namespace", namespace, "--approve").stderr
    assert server.list("ConfigMap", namespace) == [before]
