"""What counts as an outcome, and as news."""

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.kinds import Key
from reconciler.status.outcomes import Evidence, is_news, judge, remember
from reconciler.status.rows import ClusterRows, Held, Row


def outcome(commit, *rows, offline=(), **more):
    evidence = Evidence(commit=commit, **more)
    for number, row in enumerate((*rows, *offline)):
        evidence.add(ClusterRows("default", f"c{number}", {}, True, number >= len(rows), "", ()), (row,))
    return judge(evidence, {})


def ready(commit, released=None):
    return Row("app", "Ready", commit, released=released or commit)


def announced(outcomes, *, per_commit=False):
    told, found = {}, []
    for each in outcomes:
        if is_news(each, told, per_commit=per_commit):
            told = remember(each, told)
            found.append((each.commit, each.key))
    return found


def test_a_commit_is_deployed_once_every_cluster_that_answers_is_ready_on_it():
    held = ready("b")._replace(
        state="Modified", held=(Held("1", "delete", Key("", "Namespace", "", "n"), ""),)
    )
    assert outcome("b", ready("b"), ready("a")).kind == "pending"
    assert outcome("b", ready("b"), Row("app", "NotReady", "b")).kind == "pending"
    assert outcome("b", ready("b"), Row("app", "NotReady", "b", degraded=True)).kind == "failed"
    assert outcome("b", ready("b"), errors=["fleet.yaml:1: bad"]).kind == "failed"
    assert outcome("b", ready("b")._replace(released="")).kind == "pending"
    assert outcome("b", ready("b"), held).kind == "waiting"
    assert outcome("b", offline=[ready("b")]).kind == "pending"
    assert outcome("b", ready("b"), offline=[ready("a")]).summary.endswith("1 cluster (1 more offline)")


def test_a_revert_and_each_approval_are_news_and_a_readme_is_not():
    story = [
        outcome("a", ready("a")),
        outcome("readme", ready("readme", "a")),
        outcome("bad", Row("app", "ErrApplied", "a", "no")),
        outcome("readme-2", Row("app", "ErrApplied", "a", "no")),
        outcome("revert", ready("revert", "a")),
        outcome("c", ready("a"), partitions=[("app", "test")]),
        outcome("c", ready("a"), partitions=[("app", "prod")]),
    ]
    assert [commit for commit, _ in announced(story)] == ["a", "bad", "revert", "c", "c"]


@settings(derandomize=True)
@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from(["Ready", "NotReady", "ErrApplied"]))), st.booleans()
)
def test_flapping_repeats_nothing(steps, per_commit):
    number, story = 0, []
    for new_commit, state in steps:
        number += new_commit
        story.append(outcome(str(number), ready(str(number))._replace(state=state)))
    found = announced(story, per_commit=per_commit)
    assert len(found) == len(set(found))
    assert {(each.commit, each.key) for each in story if each.kind == "deployed"} <= set(found)
