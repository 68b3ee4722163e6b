import random
import subprocess

import pytest

from reconciler.render.substitution import SubstitutionError, is_variable_name, substitute
from tests.support.git_servers import program

VARIABLES = {"a": "ab/c.ab.Cd", "e": "", "n": "2", "m": "-3"}
OPERATORS = [
    *[
        ":-",
        ":=",
        "=",
        ":?",
        ":+",
        "-",
        ":",
        "#",
        "##",
        "%",
        "%%",
        "/",
        "//",
        "/#",
        "/%",
        "^",
        "^^",
        ",",
        ",,",
        ",^",
    ],
    "",
]
WORDS = [
    *[
        r"ab",
        r"*",
        r"?",
        r".",
        r"/",
        r"/",
        r":",
        r"1",
        r"2",
        r"$$",
        r"$",
        r"\/",
        r"\\",
        r"[a-c]",
        r"[^a]",
        r"[",
        r"d",
        r"${n}",
        r"${m}",
        r"${e}",
        r"${x:-b}",
        r"}",
    ]
]


def expressions(count):
    chance = random.Random(16)
    for _ in range(count):
        words = "".join(chance.choices(WORDS, k=chance.randrange(4)))
        start = chance.choice(["${"] * 8 + ["$${", "$$${", "${#"])
        yield start + chance.choice("aaaex") + chance.choice(OPERATORS) + words + "}"


def attempt(text):
    try:
        return substitute(text, VARIABLES)
    except SubstitutionError:
        return None


@pytest.mark.slow
def test_agrees_with_flux():
    command = [program("flux", "flux"), "envsubst"]

    def flux(text):
        return subprocess.run(command, input=text + "\n", env=VARIABLES, capture_output=True, text=True)

    results = {text: attempt(text) for text in expressions(6000)}
    good = {text: result for text, result in results.items() if result is not None}
    assert dict(zip(good, flux("\n".join(good)).stdout.splitlines(), strict=True)) == good
    for text in [text for text in results if text not in good][:20]:
        assert flux(text).returncode, text


def test_doubling_every_dollar_protects_any_text():
    for text in expressions(500):
        assert substitute(text.replace("$", "$$"), VARIABLES) == text


def test_unknown_variables_stay_as_written():
    names = []
    text = "${x^^} ${y:-d} ${a/b/${z}} ${n:-${unused}} ${y:-<${w}>}"
    assert substitute(text, VARIABLES, unknown=names.append) == "${x^^} d ${a/b/${z}} 2 <${w}>"
    assert names == ["x", "z", "w"]


@pytest.mark.parametrize(
    "text", ["${a:-hunter2", "${a:-" * 999, "${big}" * 40, "${big//x/${big}}", "${a:1:-1}"]
)
def test_errors_have_a_line_and_no_text(text):
    with pytest.raises(SubstitutionError) as caught:
        substitute("\n" + text, {"a": "hunter2", "big": "x" * 2**20})
    assert caught.value.line == 2
    assert "hunter2" not in str(caught.value)


def test_variable_names():
    assert [name for name in ["_a1", "1a", "a-b", "é", "a\n", ""] if is_variable_name(name)] == ["_a1"]
