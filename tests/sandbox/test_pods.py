from reconciler.sandbox.simulated_pods import simulated_pods
from tests.support import objects
from tests.support.wait import until


def test_a_deployment_becomes_available_with_controllers_and_the_stand_in(fresh_server):
    server = fresh_server(controllers=True)
    with simulated_pods([server]):
        server.create(objects.deployment("web", replicas=2))
        until(lambda: server.get("Deployment", "web")["status"].get("availableReplicas") == 2)
    assert [pod["status"]["phase"] for pod in server.list("Pod")] == ["Running"] * 2
