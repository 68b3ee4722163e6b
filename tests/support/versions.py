"""Marks the tests that an older API server cannot run."""

import pytest

from reconciler.sandbox.programs import kubernetes_version


def needs_kubernetes(minor, reason):
    is_older = int(kubernetes_version().partition(".")[2]) < minor
    return pytest.mark.skipif(is_older, reason=f"it needs Kubernetes 1.{minor}: {reason}")
