"""The schemas of custom resources, from their CRDs."""

from functools import cached_property

from reconciler.api.data import dig
from reconciler.api.release import Manifest
from reconciler.preview.openapi.built_in import object_meta
from reconciler.preview.openapi.check import Rule, Violation, violations
from reconciler.preview.openapi.schema import ANYTHING, Schema


class Definition:
    """A Definition is one CRD. Its schemas are read only if some object is of its kind."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    @cached_property
    def _served(self) -> dict[str, Schema]:
        """The schema of each version that is served. It is empty if the CRD cannot say."""
        listed = dig(self._manifest.parse(), "spec", "versions")
        # A CRD that secrets flow into may hold stand-ins, and its choices and patterns must not be shown.
        if self._manifest.secret or not isinstance(listed, list):
            return {}
        served = {}
        for version in listed:
            if dig(version, "served") is True:
                schema = dig(version, "schema", "openAPIV3Schema")
                served[str(version.get("name"))] = Schema(schema) if isinstance(schema, dict) else ANYTHING
        return served

    def violations(self, manifest: Manifest, *, judges_content: bool) -> list[Violation]:
        version = manifest.api_version.rpartition("/")[2]
        if schema := self._served.get(version):
            return violations(manifest.body, schema, object_meta(), judges_content=judges_content)
        if not self._served:
            return []
        problem = f"names a version that CRD {self._manifest.key.name} does not serve"
        return [Violation(("apiVersion",), Rule.UNSERVED, problem, f"use {' or '.join(self._served)}")]
