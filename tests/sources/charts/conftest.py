import contextlib

import pytest

from reconciler.sources.charts import web
from reconciler.sources.git import transports
from tests.support.chart_servers import ChartRunner, ChartServer


@pytest.fixture(autouse=True)
def _no_throttle_outlasts_a_test():
    yield
    web.THROTTLES.by_server.clear()
    transports.THROTTLES.by_server.clear()


@pytest.fixture
def runner(tools, state_dir):
    return ChartRunner(state_dir)


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(ChartServer(tmp_path, **options))
