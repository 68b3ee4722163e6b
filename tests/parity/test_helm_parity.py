"""Runs a few fixed seeds. `PARITY_RENDERS=100-600` and `PARITY_INSTALLS=10-40` choose others."""

import json
import os
import subprocess

import pytest

from reconciler.api.errors import InputError
from reconciler.api.secrecy import leaves_by_pointer
from reconciler.api.yaml_reader import read_documents
from reconciler.placement.options import options_for
from reconciler.render.job import Context
from reconciler.sandbox.client import DISCOVERY
from tests.parity.charts import RELEASE, Case
from tests.support import objects as o
from tests.support.removals import held, synced
from tests.support.repo import write_files
from tests.support.wait import until

MARKS = ("reconciler.gitops/", "meta.helm.sh/", "app.kubernetes.io/managed-by")


def seeds(variable, default):
    first, _, last = os.environ.get(variable, default).partition("-")
    return range(int(first), int(last or first) + 1)


class Helm:
    """The real helm, with a case's chart and values in a folder of their own."""

    def __init__(self, case, folder, env):
        self._folder, self._env = folder, env
        values = {f"values/{index}.yaml": text for index, text in enumerate(case.values)}
        write_files(folder, case.sources | values)
        self._arguments = [RELEASE, f"./{case.chart}", *(f"--values={path}" for path in values)]
        for source, destination in case.packaged:  # This is all that `helm dependency update` does with them.
            packaged = self._run("package", source, "--destination", destination)
            assert packaged.returncode == 0, packaged.stderr

    def __call__(self, verb, *flags):
        return self._run(verb, *self._arguments, *flags)

    def _run(self, *arguments):
        command = ["helm", *arguments]
        return subprocess.run(command, cwd=self._folder, env=self._env, capture_output=True, timeout=120)


def printed(done):
    """The objects in the output of `helm template`."""
    documents = [document.value for document in read_documents(done.stdout, "helm")]
    return [obj for each in documents for obj in (each["items"] if each["kind"] == "List" else [each])]


def by_name(objects):
    return {f"{obj['kind']}/{obj['metadata']['name']}": obj for obj in objects}


def never_runs(obj):
    return (obj["metadata"].get("annotations") or {}).get("helm.sh/hook") == "test"


def difference(field, ours, theirs):
    common = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
    start = max(0, common - 60)
    return (
        f"{field}, from {start}:\n  ours: {ours[start : start + 200]}\n  helm: {theirs[start : start + 200]}"
    )


def assert_same(ours, theirs):
    __tracebackhide__ = True
    assert ours.keys() == theirs.keys()
    for name in ours:
        if ours[name] != theirs[name]:
            one, other = (dict(leaves_by_pointer(each[name])) for each in (ours, theirs))
            fields = sorted(field for field in one | other if one.get(field, ...) != other.get(field, ...))
            lines = [difference(field, repr(one.get(field)), repr(other.get(field))) for field in fields]
            pytest.fail("\n".join([f"{name} differs", *lines]))


@pytest.mark.parametrize("seed", seeds("PARITY_RENDERS", "1-16"))
def test_a_chart_renders_as_under_helm_template(seed, shop, tools, environment, tmp_path):
    case = Case(seed, 0, "here")
    upgrade = seed % 2 == 0
    helm = Helm(case, tmp_path / "helm", environment())
    theirs = helm("template", "--namespace=here", "--include-crds", f"--is-upgrade={upgrade}")
    shop.configure(paths=["app"])
    scan = shop.scan(case.repository)
    assert not scan.failures
    bundle = scan.bundles["shop-app"]
    options = options_for(bundle.spec, bundle.spec.target_customizations, shop.access.repo.spec)

    def render():
        recipe = shop.run(shop.renderer.prepare(shop.tree, bundle, options, shop.access))
        context = Context(release_name=RELEASE, namespace="here", values=options.helm.values, upgrade=upgrade)
        return shop.run(shop.renderer.render(shop.tree, recipe, context))

    if theirs.returncode:
        assert b"type mismatch" in theirs.stderr, theirs.stderr  # A null has taken a subchart's place.
        with pytest.raises(InputError, match="type mismatch"):
            render()
        return
    rendered = render()
    ours = by_name(document.value for document in (*rendered.chart_crds, *rendered.objects))
    assert_same(ours, by_name(obj for obj in printed(theirs) if not never_runs(obj)))


def deployed(server, case, namespace):
    """A namespace's objects and CRDs, without what the server or either tool adds, or the namespace's name."""
    crds = [crd for crd in server.list("CustomResourceDefinition") if namespace in crd["spec"]["group"]]
    defined = {f"{crd['spec']['names']['kind']}.{crd['spec']['group']}" for crd in crds}
    kinds = ["ConfigMap", "Secret", "Deployment", *defined.intersection(case.kinds)]
    selector = "owner!=helm,!reconciler.gitops/ledger"
    objects = crds + [obj for kind in kinds for obj in server.list(kind, namespace, selector=selector)]
    for obj in objects:
        obj.pop("status", None)
        metadata = obj["metadata"]
        obj["metadata"] = {"name": metadata["name"]} | {
            part: {key: value for key, value in metadata.get(part, {}).items() if not key.startswith(MARKS)}
            for part in ("labels", "annotations")
        }
    return by_name(json.loads(json.dumps(objects).replace(namespace, "NAMESPACE")))


def add_crds(helm, server, namespace):
    """Creates the CRDs that helm would install, and waits until discovery shows their kinds.

    An upgrade leaves new ones to the user, and after an install helm may ask for the capabilities too soon.
    """
    objects = printed(helm("template", f"--namespace={namespace}", "--include-crds"))
    wanted = set()
    for crd in (obj for obj in objects if obj["kind"] == "CustomResourceDefinition"):
        server.apply(crd)
        wanted.add(crd["metadata"]["name"])

    def served():
        groups = server.request("GET", "/apis", headers={"Accept": DISCOVERY})["items"]
        return {
            f"{resource['resource']}.{group['metadata']['name']}"
            for group in groups
            for resource in group["versions"][0].get("resources", ())
        }

    until(lambda: wanted <= served())


@pytest.mark.parametrize("seed", seeds("PARITY_INSTALLS", "1-2"))
def test_a_chart_installs_and_upgrades_as_under_helm(
    seed, cli, repo, server, namespace, environment, tmp_path
):
    peer = server.create(o.namespace(namespace.replace("test", "helm")))["metadata"]["name"]
    source = (repo.url, "--name", namespace, "--path", "app")
    for edition, verb in enumerate([["install"], ["upgrade", "--reset-values"]]):
        ours, theirs = (Case(seed, edition, each, on_cluster=True) for each in (namespace, peer))
        helm = Helm(theirs, tmp_path / f"helm-{edition}", environment())
        add_crds(helm, server, peer)
        done = helm(*verb, f"--namespace={peer}")
        write_files(repo.path, {path.name: None for path in repo.path.iterdir() if path.name != ".git"})
        repo.commit(ours.repository)

        if done.returncode:
            assert b"type mismatch" in done.stderr, done.stderr
            assert "type mismatch" in json.dumps(synced(cli, *source, status=1))
            return
        status = synced(cli, *source)
        if held(status):  # A change that removes most of a repository's objects waits for approval.
            assert all("more than half" in reason for reason in held(status).values()), held(status)
            synced(cli, *source, "--approve")
        assert_same(deployed(server, ours, namespace), deployed(server, theirs, peer))
