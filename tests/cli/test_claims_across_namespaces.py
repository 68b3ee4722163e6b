"""A custom kind that has no namespace is the same object in every bundle."""

from tests.support import objects as o
from tests.support.bundles import raw


def test_two_bundles_cannot_both_declare_an_object_that_has_no_namespace(cli, repo):
    widget = o.manifest("example.com/v1", "Widget", "one")
    files = raw("a", widget, defaultNamespace="a") | raw("b", widget, defaultNamespace="b")
    repo.commit(files | raw("crds", o.crd(scope="Cluster")))

    done = cli("validate", repo.path)

    assert done.returncode == 1
    assert "both declare Widget one" in done.stdout
