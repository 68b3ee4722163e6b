import copy
import json
import random
import subprocess

import pytest

from reconciler.render.helm.strvals import set_value

BASE = {"m": {"k": "v"}, "l": ["x", {"k": "v"}], "s": "text"}
PATHS = [
    r"a",
    r"a.b",
    r"m.k",
    r"a\.b",
    r"l[1].z",
    r"l[3]",
    r"l[0].k",
    r"a[1][1]",
    r"a[0].b",
    r"s.x",
    r"m[0]",
    r"a[-1]",
    r"a.",
    r"l[0]x",
]
TEXTS = [
    "",
    *[
        r"x",
        r"TRUE",
        r"null",
        r"0",
        r"007",
        r"-5",
        r"1.5",
        r"{a,1}",
        r"{}",
        r"{a",
        r"a,b",
        r"a,b=2",
        r"a\,b",
        r"a,",
        r"{a}b=1",
        r"9223372036854775808",
    ],
]


@pytest.mark.slow
def test_agrees_with_helm(tools, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: c, version: 1.0.0}")
    (tmp_path / "templates/t.yaml").write_text("out: {{ toJson .Values }}")
    (tmp_path / "base.json").write_text(json.dumps(BASE))
    chance = random.Random(16)
    cases = [(path, chance.choice(["", "x"])) for path in PATHS] + [
        (chance.choice(PATHS[:8]), t) for t in TEXTS
    ]
    for path, text in [*cases, ("a[0].b", "")]:
        command = [
            tools / "helm",
            "template",
            tmp_path,
            "-f",
            tmp_path / "base.json",
            "--set",
            f"{path}={text}",
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            with pytest.raises(ValueError):
                set_value(BASE, path, text)
        else:
            assert set_value(BASE, path, text) == json.loads(done.stdout.partition("out: ")[2]), (path, text)


def test_any_text_is_kept_if_literal_and_never_quoted_or_written_to_the_input():
    chance = random.Random(16)
    values = copy.deepcopy(BASE)
    for _ in range(1000):
        text = "".join(chance.choices([*"\\,[]{}=.'\"\n1", "hunter2"], k=chance.randrange(7)))
        assert set_value(values, "m.k", text, literal=True)["m"] == {"k": text}
        try:
            set_value(values, chance.choice(PATHS), text)
        except ValueError as error:
            assert "hunter2" not in str(error)
    assert values == BASE


def test_quotes_make_a_string():
    assert set_value({}, "a", "'1'") == {"a": "1"}
