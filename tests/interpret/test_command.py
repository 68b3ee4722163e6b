"""`reconciler interpret`."""

import json

import pytest

from reconciler.api.errors import UsageError
from reconciler.cli.interpret import run
from tests.interpret.documents import customization, kiln, thing

WEB = thing("apps/v1", "Deployment", {"replicas": 3})


@pytest.fixture
def interpret(tmp_path, capsys):
    def call(operation, *documents, interpreters=()):
        file = tmp_path / "objects.yaml"
        file.write_text("".join(f"---\n{json.dumps(each)}\n" for each in documents))
        status = run(operation, file, interpreters)
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return call


@pytest.mark.parametrize(
    ("operation", "document", "enabled", "result"),
    [
        ("health", kiln(), False, {"status": "Healthy", "message": ""}),
        ("replicas", WEB, True, {"replicas": 3, "requirements": None}),
        ("components", WEB, False, []),
        ("revise", {"object": WEB, "replicas": 0}, True, WEB | {"spec": {"replicas": 0}}),
        ("retain", {"object": kiln(), "observed": kiln({})}, False, kiln()),
        ("dependencies", {"object": WEB}, True, []),
        ("status", kiln({}, {"a": 1}), False, {"a": 1}),
        ("aggregate", {"object": kiln(), "statusItems": []}, False, kiln()),
    ],
)
def test_each_operation(interpret, operation, document, enabled, result):
    assert interpret(operation, document) == (0, [{"enabled": enabled, "result": result}])


def test_a_bad_document_spoils_only_its_own_line(interpret):
    status, lines = interpret("revise", WEB, ["a"], {"object": WEB, "replicas": 1})
    assert status == 1
    assert [list(line) for line in lines] == [["error"], ["error"], ["enabled", "result"]]
    assert "`replicas`" in lines[0]["error"]


def test_a_folder_holds_documents_scripts_and_other_files(interpret, tmp_path):
    folder = tmp_path / "rules"
    (folder / "pottery.example" / "Wheel").mkdir(parents=True)
    (folder / "pottery.example" / "Wheel" / "health.lua").write_text("return {status = 'Missing'}")
    script = customization(healthInterpretation="function InterpretHealth() return false end")
    (folder / "kiln.yaml").write_text(f"kind: Other\n---\n{json.dumps(script)}\n", encoding="utf-16")
    (folder / "broken.yaml").write_text("{{ not: YAML")
    (folder / "cases.yaml").write_text("name: Interpreter cases\nobservedObj: [")
    wheel = thing("pottery.example/v1", "Wheel")
    _, lines = interpret("health", kiln(), wheel, interpreters=[folder, folder / "kiln.yaml"])
    assert [line["result"]["status"] for line in lines] == ["Progressing", "Missing"]


def test_a_missing_path_is_bad_usage(interpret, tmp_path):
    with pytest.raises(UsageError, match="absent: no such file"):
        interpret("health", kiln(), interpreters=[tmp_path / "absent"])


def test_kinds_may_link_to_one_script_and_it_may_measure_time(interpret, tmp_path):
    folder = tmp_path / "pottery.example"
    for kind in ("Kiln", "Wheel"):
        (folder / kind).mkdir(parents=True)
    (folder / "Kiln" / "health.lua").write_text(
        "local hour = os.difftime(os.time{year = '1970', month = '01', day = '01', hour = '01'}, 0)\n"
        "return {status = 'Missing', message = hour .. ' ' .. tostring(os.time{} < 0)}"
    )
    (folder / "Wheel" / "health.lua").symlink_to("../Kiln/health.lua")
    _, lines = interpret("health", kiln(), thing("pottery.example/v1", "Wheel"), interpreters=[folder])
    assert [line["result"] for line in lines] == [{"status": "Missing", "message": "3600 true"}] * 2
