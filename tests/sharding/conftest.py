import pytest

from tests.support.replicas import Replicas


@pytest.fixture
def replicas(daemon, server, namespace, tmp_path):
    return Replicas(daemon, server, namespace, tmp_path)
