import pytest

from tests.support.chart_servers import ChartRunner


@pytest.fixture
def runner(tools, state_dir):
    return ChartRunner(state_dir)
