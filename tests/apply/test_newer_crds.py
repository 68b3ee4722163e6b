"""A CRD that someone else installed is not downgraded, although later releases drop fields too."""

import pytest

from reconciler.apply.crd_schemas import seems_newer
from tests.support import objects as o


def crd(fields, release=""):
    made = o.crd(annotations={"example.com/version": release})
    spec = {"type": "object", "properties": {name: {"type": "string"} for name in fields.split()}}
    made["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": {"properties": {"spec": spec}}}
    return made


@pytest.mark.parametrize(
    ("live", "charts", "expected"),
    [
        (crd("a new newer"), crd("a old"), True),
        (crd("a old"), crd("a new newer"), False),
        (crd("a"), crd("a"), False),
        (crd("a new", "v1.10.0"), crd("a old older", "v1.9.0"), True),
        (crd("a old older", "v1.9.0"), crd("a", "v1.10.0"), False),
    ],
)
def test_the_projects_version_decides_and_otherwise_the_number_of_fields(live, charts, expected):
    assert seems_newer(live, charts) is expected
