import os
import resource

import pytest

from reconciler.interpret.cel import override_expression, readiness_check
from tests.interpret.documents import condition, having, kiln

LIVE = kiln({"size": 3, "memory": "1Gi"}, having(condition("Fired", reason="Hot"), "Glazed"))


@pytest.mark.parametrize(
    ("expression", "ready"),
    [
        ("self.spec.size == 3", True),
        ("self.spec.size", False),
        ("self.spec.absent == 3", False),
        ("self.spec.size() == 2", True),
        ("self['spec'].size == 3 && size(self) == 5", True),
        ("has(self.spec.size) && !has(self.spec.absent)", True),
        ("self.?absent.?deeper.orValue(true)", True),
        ("self.status.conditions.filter(c, c.type == 'Fired')", True),
        ("self.status.conditions.filter(c, c.type == 'Glazed')", False),  # It has no reason.
        ("self.status.conditions", False),
        ("self.status['conditions']", False),
        ("self.status.conditions[0]", False),
        ("compareResourceQuantities(self.spec.memory, '1G') == 1", True),
        ("compareResourceQuantities('lots', '1G') == 1", False),
        ("composition.metadata.name == '' && 'A'.lowerAscii() == 'a' && base64.encode(b'a') == 'YQ=='", True),
        ("lists.range(100000).all(n, n >= 0)", False),  # Past the engine's budget.
    ],
)
def test_readiness_follows_enos_rules(expression, ready):
    assert readiness_check(expression)(LIVE) is ready


@pytest.mark.parametrize("expression", ["self.spec.(", "slef.spec", "nothing(self)", ""])
def test_an_expression_that_does_not_compile_is_refused_in_one_line(expression):
    with pytest.raises(ValueError, match=r"\A.+\Z"):
        readiness_check(expression)


def test_an_override_gives_json_or_nothing():
    expression = override_expression("pathManagedByEno ? dyn(self.spec) : dyn([self.spec.size + 1])")
    assert expression(LIVE, True) == LIVE["spec"]
    assert expression(LIVE, False) == [4]
    assert expression({}, False) is None
    assert override_expression("b'bytes'")(LIVE, False) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "['xx']" + ".map(a, a + a)" * 15 + ".map(a, a.replace('x', a))" * 2 + "[0].size() > 0",
        "lists.range(9000).map(a, lists.range(900000)).size() > 0",
    ],
)
def test_a_repository_cannot_exhaust_our_memory(expression):
    check, peak = readiness_check(expression), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert not check(LIVE)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * peak
    spent = os.times().children_user + os.times().children_system
    assert not any(check(LIVE) for _ in range(20))
    assert os.times().children_user + os.times().children_system == spent  # It is not tried again at once.
    assert readiness_check("self.spec.memory + 'é' == '1Gié'")(LIVE)
