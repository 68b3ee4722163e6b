"""New objects that the server refuses for as long as the old ones exist."""

from tests.support import objects as o


def node_port(name, **spec):
    service = o.service(name)
    service["spec"] |= {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30007}], **spec}
    return service


def test_a_renamed_service_gets_its_node_port_but_an_invalid_one_costs_nothing(app):
    def services():
        return {each["metadata"]["name"] for each in app.server.list("Service", app.namespace)}

    app.sync(node_port("old"), o.service("other"))
    app.sync(node_port("new", sessionAffinity="Wrong"), status=1)
    assert services() == {"old", "other"}

    app.sync(node_port("new"))
    assert services() == {"new"}
    assert app.get("Service", "new", "spec", "ports")[0]["nodePort"] == 30007
    app.delete("Service", "new")
