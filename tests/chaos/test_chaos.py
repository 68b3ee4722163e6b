import pytest

from tests.chaos.run import run


@pytest.mark.timeout(400)
def test_no_promise_is_broken_by_one_or_two_faults_of_every_kind(fresh_server, tmp_path):
    struck = run(fresh_server(), tmp_path, count=40, seed=7)

    assert {"kill -9", "server restart", "full disk", "corrupt state", "429s", "Git outage"} <= struck.keys()
    assert {
        "rollback",
        "moved chart",
        "option edit",
        "old branch",
        "second writer",
        "failing API",
    } <= struck.keys()
