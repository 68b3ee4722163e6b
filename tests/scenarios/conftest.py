import pytest

from tests.support.app import App


@pytest.fixture
def app(cli, daemon, repo, server, namespace):
    return App(cli, daemon, repo, server, namespace)
