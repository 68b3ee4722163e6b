"""The shipped library against the cases of Karmada's own third-party interpreters."""

from pathlib import Path

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.interpret import quantities
from reconciler.interpret.interpreters import Interpreters

CORPUS = Path(__file__).parents[3] / "shared" / "corpus" / "karmada"
FILES = sorted(CORPUS.glob("*.yaml"))

pytestmark = pytest.mark.skipif(not FILES, reason="needs the shared folder of other projects' test files")

# The cases that differ on purpose, by file and position (docs/interpreters.md gives the reasons).
DIFFERENT = {
    # A job whose image cannot be pulled is not healthy.
    "flink.apache.org_v1beta1_FlinkDeployment": (6, 9),
    # Conditions that Karmada's hub composes, and counters that it fills in with 0.
    "apps.kruise.io_v1alpha1_BroadcastJob": (0,),
    "kubeflow.org_v1_Notebook": (1, 2, 13),
    "kubeflow.org_v1_PyTorchJob": (1,),
    "kubeflow.org_v1_TFJob": (1, 2),
    # Karmada leaves out observedGeneration, which its own aggregation then waits for.
    "source.toolkit.fluxcd.io_v1beta2_HelmChart": (8, 9),
}


def comparable(value, key=""):
    if key == "resourceRequest":
        return {name: quantities.parse(amount).value for name, amount in value.items()}
    if isinstance(value, dict):
        return {name: comparable(item, name) for name, item in value.items()}
    if isinstance(value, list):
        items = [comparable(item) for item in value]
        unordered = key in ("dependencies", "components")
        return sorted(items, key=lambda item: (item.get("kind"), item["name"])) if unordered else items
    return value


def answer(interpreters, case):
    obj = case.get("desiredObj") or case["observedObj"]
    match case["operation"]:
        case "InterpretHealth":
            health = interpreters.health(obj)
            assert health.status != "Unknown", health
            return {"healthy": health.status == "Healthy"}
        case "InterpretReplica":
            count, requirements = interpreters.replicas(obj)
            return {"replica": count, "requires": requirements}
        case "InterpretComponent":
            return {"components": interpreters.components(obj)}
        case "ReviseReplica":
            return {"revised": interpreters.revise(obj, case["inputReplicas"])}
        case "Retain":
            return {"retained": interpreters.retain(obj, case["observedObj"])}
        case "InterpretDependency":
            return {"dependencies": interpreters.dependencies(obj)}
        case "InterpretStatus":
            return {"status": interpreters.status(obj)}
    return {"aggregatedStatus": interpreters.aggregate(obj, case.get("statusItems")).get("status") or {}}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_library_agrees_with_karmada(file):
    interpreters, differing = Interpreters(), {}
    for position, document in enumerate(read_documents(file.read_bytes(), file.name)):
        expected = dict(document.value["output"])
        if "aggregatedStatus" in expected:  # The rest is the hub's own copy of the object.
            expected["aggregatedStatus"] = expected["aggregatedStatus"].get("status") or {}
        found = answer(interpreters, document.value)
        if comparable({key: found[key] for key in expected}) != comparable(expected):
            differing[position] = (found, expected)
    assert differing.keys() == set(DIFFERENT.get(file.stem, ())), differing
