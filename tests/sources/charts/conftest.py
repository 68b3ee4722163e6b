import contextlib

import pytest

from tests.support.chart_servers import ChartRunner, ChartServer


@pytest.fixture
def runner(tools, state_dir):
    return ChartRunner(state_dir)


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(ChartServer(tmp_path, **options))
