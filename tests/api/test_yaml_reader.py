import contextlib
import subprocess
import sys
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api import limits
from reconciler.api.data import encode
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import read_documents, read_one

TEXT = "# first\na: é\n---\n\nb:\n  - c: |\n      one\n      two\n  - d: 1.10\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_values_and_lines_do_not_depend_on_how_a_file_was_saved(encoding, newline):
    first, second = read_documents(TEXT.replace("\n", newline).encode(encoding), "f.yaml")
    assert (first.line, first.value) == (2, {"a": "é"})
    assert (second.line, second.value) == (5, {"b": [{"c": "one\ntwo\n"}, {"d": 1.1}]})
    assert second.locate(("b", 1, "d")) == (9, "1.10")
    assert second.locate(("b", 1, "absent")) == (9, None)


def test_files_joined_with_their_boms_read_as_clean_ones():
    joined = "a: 1\n".encode("utf-8-sig") + "---\nb: 2\n".encode("utf-8-sig")
    assert [document.value for document in read_documents(joined, "f.yaml")] == [{"a": 1}, {"b": 2}]


def test_each_use_of_an_anchor_is_its_own_copy():
    value = read_one(b"a: &x {b: [1]}\nc: *x\nd: {<<: *x}", "f.yaml").value
    value["a"]["b"].append(2)
    assert value["c"] == value["d"] == {"b": [1]}


def test_lists_and_empty_maps_are_left_to_the_manifest_reader():
    documents = read_documents(b"kind: List\nitems: [{a: 1}]\n---\n{}\n", "f.yaml")
    assert [document.value for document in documents] == [{"kind": "List", "items": [{"a": 1}]}, {}]


def test_read_one_takes_an_empty_file_but_not_two_documents():
    assert read_one(b"# nothing\n", "f.yaml").value is None
    with pytest.raises(InputError, match=r"f.yaml:3: .* more than one document"):
        read_one(b"a: 1\n---\nb: 2\n", "f.yaml")


MISTAKES = [
    (b"a:\n\tb: hunter2\n", 2, "not tabs"),
    (b"a: 1\n<<<<<<< HEAD\nb: hunter2\n=======\nb: 3\n>>>>>>> x\n", 2, "merge conflict"),
    (b"a: 1\nb: {{ .hunter2 }}\n", 2, "inside a chart"),
    (b"a: 1\nb: hunter2: c\n", 2, "invalid YAML"),
    (b"a: 1\nb: *hunter2\n", 2, "names no anchor"),
    (b"a: 1\nb: &hunter2 [*hunter2]\n", 2, "its own anchor"),
    (b"a: 1\nb: @hunter2\n", 2, "invalid YAML"),
    (b"a: 1\nb: !hunter2!x y\n", 2, "invalid YAML"),
    (b"a: 1\nb: !hunter2%c0%80 y\n", None, "tag"),
    (b"a: 1\nb: !!int hunter2\n", 2, "does not suit its tag"),
    (b'a: 1\nb: "\\qhunter2"\n', 2, "invalid YAML"),
    (b"a: 1\nb: hunter2\xff\n", 2, "UTF-8"),
    ("a: éééééééééé\nb: hunter2\x01\n".encode(), 2, "control character"),
    (b'{"a": 1,\n "b": "hunter2" "c"}', 2, "invalid YAML"),
]


@pytest.mark.parametrize(("data", "line", "advice"), MISTAKES)
def test_a_mistake_gets_its_line_and_is_never_quoted(data, line, advice):
    with pytest.raises(InputError, match=advice) as caught:
        read_documents(data, "f.yaml")
    assert (caught.value.path, caught.value.line) == ("f.yaml", line)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_document_does_not_show_its_content():
    assert "hunter2" not in repr(read_one(b"password: hunter2", "f.yaml"))


FRAGMENTS = [
    *"{}[],:-?|>'\"\\#%\n\t a1\0",
    ": ",
    "- ",
    "&a ",
    "*a",
    "<<",
    "---",
    "!!int ",
    "!!binary ",
    "1e999",
]


@settings(derandomize=True, max_examples=1000, deadline=None)
@given(
    st.binary(max_size=20) | st.lists(st.sampled_from(FRAGMENTS)).map(lambda parts: "".join(parts).encode())
)
def test_any_input_gives_json_or_an_input_error(data):
    with contextlib.suppress(InputError):
        for document in read_documents(data, "f.yaml"):
            assert encode(document.value) != b"null"
            assert document.locate(("a", 0))[0] >= 1


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_is_allowed_up_to_the_limit(opening, closing):
    def nested(depth):
        return f"{opening * depth}1{closing * depth}".encode()

    assert encode(read_one(nested(limits.NESTING), "f.yaml").value) == nested(limits.NESTING)
    with pytest.raises(InputError, match="nest more than"):
        read_one(nested(limits.NESTING + 1), "f.yaml")


def bomb(first, later):
    return f"l0: &l0 {first}\n" + "".join(f"l{i + 1}: &l{i + 1} {later(f'*l{i}')}\n" for i in range(300))


TOO_MUCH = {
    "size": (lambda: "#" * (limits.FILE_BYTES + 1), "larger than"),
    "values": (lambda: "[" + "a," * 10_000_000 + "]", "1,000,000 values"),
    "JSON values": (lambda: '{"a":[' + "[]," * 10_000_000 + "1]}", "1,000,000 values"),
    "documents": (lambda: "---\n" * 8_000_000, "1,000,000 values"),
    "JSON documents": (lambda: "{}" * 16_000_000, "invalid YAML"),
    "nested lists": (lambda: "[" * 10_000_000, "nest"),
    "nested blocks": (lambda: "- " * 10_000_000, "nest more than"),
    "nested JSON": (lambda: '{"a":' * 100_000, "nest more than"),
    "nested aliases": (lambda: bomb("[]", lambda alias: f"[{alias}]"), "nest more than"),
    "alias bomb": (lambda: bomb("[]", lambda alias: f"[{', '.join([alias] * 9)}]"), "aliases expand"),
    "merge bomb": (lambda: bomb("{a: 1}", lambda a: f"{{<<: [{a}, {a}], b: {a}, c: {a}}}"), "aliases expand"),
    "long aliases": (lambda: f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 10_000}]", "aliases expand"),
    "many aliases": (lambda: f"a: &a []\nb: [{'*a,' * 10_000_000}]", "aliases expand"),
}
CAPPED_READ = """
import resource, sys
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import read_documents
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20,) * 2)
try:
    read_documents(sys.stdin.buffer.read(), "f.yaml")
except InputError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", TOO_MUCH)
def test_input_past_a_limit_is_refused_within_a_cap_on_time_and_memory(name):
    make, message = TOO_MUCH[name]
    done = subprocess.run([sys.executable, "-c", CAPPED_READ], input=make(), capture_output=True, text=True)
    assert message in done.stdout, (done.returncode, done.stderr)
