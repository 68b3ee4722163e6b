"""The real kubectl is the judge. It takes 0.1 s to start, so each call carries many documents."""

import codecs
import json

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents
from tests.support.oracle import ENVELOPE, HEADER, kubectl_reads, payloads

AGREED = {
    "2024-01-02": "2024-01-02",
    "2024-01-02T03:04:05Z": "2024-01-02T03:04:05Z",
    "2024-13-45": "2024-13-45",
    "[=, <<, !foo 12, ! 12, !!str 12]": ["=", "<<", "12", "12", "12"],
    "[1e3, 1.0e3, 12e03, -.5]": [1000, 1000, 12000, -0.5],
    "[0o17, 0X1F, 08]": [15, 31, 8],
    "[017, 0x1f, 0b11, 1_000, 0b-1, .1_0]": [15, 31, 3, 1000, -1, 0.1],
    "[12:30:45, 22:22]": ["12:30:45", "22:22"],
    "[y, Y, n, N, yes, on, Off, oN]": [True, True, False, False, True, True, False, "oN"],
    "[~, null]": [None, None],
    "": None,
    "[1.0, -0.0, 9223372036854775807, 9223372036854775808]": [1, 0, 2**63 - 1, 2.0**63],
    "[1234567890123456789.0, -9223372036854775809, 1e400]": [1234567890123456800, -(2.0**63), "1e400"],
    "0" * 5000 + "9": 9,
    "9" * 5000: "9" * 5000,
    "{1: a, 0x10: b, on: c}": {"1": "a", "16": "b", "true": "c"},
    "{y: a}": {"true": "a"},
    "{1.10: a, 1e7: b, 0.1234567891: c, 1e300: d}": {
        "1.1": "a",
        "1e+07": "b",
        "0.12345679": "c",
        ".inf": "d",
    },
    "{1: a, true: b}": {"1": "a", "true": "b"},
    "{a: 1, a: 2}": {"a": 2},
    "{<<: {a: 1}, a: 2}": {"a": 2},
    "{<<: [{a: 1}, {a: 2}]}": {"a": 1},
    "{a: 2, <<: {a: 1}}": {"a": 1},
    "[{'<<': {a: 1}}, {!!str <<: {a: 1}}, {!!merge <<: {a: 1}}]": [{"<<": {"a": 1}}] * 2 + [{"a": 1}],
    "[!!binary aGk=, !!binary 4oI=, !!set {a}]": ["hi", "\ufffd\ufffd", {"a": None}],
    "[!!int '12', !!float 1, !!bool yes, !!null '']": [12, 1, True, None],
    "[&a 1, &a 2, *a]": [1, 2, 2],
    "[&a [&a 1], *a]": [[1], 1],
    r"""["it\'s", "a\\'b", 'c\', d\'e]""": ["it's", "a\\'b", "c\\", "d\\'e"],
    "|\n  it\\'s": "it\\'s\n",
    "|\r\n  a\r\n  b\r": "a\nb\n",
}
REFUSED = [
    ".inf", ".nan", "{~: a}", "{[a]: b}", "&a [*a]", "[&a 1, &a [*a]]", "*a", "{<<: 1}",
    "!!int 1.5", "!!int abc", "!!bool 1", "!!null a", "!!binary '@@'", "\x7f", "a: b", "'a",
]  # fmt: skip

TEXT = HEADER + "v: |\n  café\n  two\n"
JSON = json.dumps(ENVELOPE | {"v": ["\U0001f600", 1.0, 10**30]}, indent="\t")
FILES = {
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": f"{TEXT}---\n{TEXT}".replace("\n", "\r\n").encode(),
    "UTF-16 LE": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "BOM before a later document": f"{TEXT}---\n\ufeff{TEXT}".encode(),
    "no final newline": TEXT.rstrip().encode(),
    "empty documents": f"---\n---\n# comment\n---\nnull\n---\n{TEXT}---\n".encode(),
    "comments on separators": f"{TEXT}--- # a\n{TEXT}---#b\n{TEXT}".encode(),
    "JSON with tabs and surrogates": JSON.encode(),
    "JSON in UTF-16": JSON.encode("utf-16"),
    "JSON stream": f"{JSON}{JSON} null {JSON}".encode(),
}


def we_read(data):
    try:
        return [document.value for document in read_documents(data, "probe.yaml")]
    except InputError:
        return None


def stream(values):
    return "---\n".join(f"{HEADER}v: {value}\n" for value in values).encode()


def assert_agreement(tools, data):
    theirs = kubectl_reads(data)
    assert theirs, "kubectl refused it"
    assert payloads(we_read(data)) == payloads(theirs)


@pytest.mark.parametrize("text", AGREED, ids=lambda text: text[:40])
def test_known_traps_read_as_expected(text):
    assert payloads(we_read(stream([text]))) == payloads([{"v": AGREED[text]}])


def test_kubectl_expects_the_same(tools):
    assert payloads(kubectl_reads(stream(AGREED))) == payloads({"v": v} for v in AGREED.values())


@pytest.mark.parametrize("text", REFUSED)
def test_both_refuse(tools, text):
    assert (we_read(stream([text])), kubectl_reads(stream([text]))) == (None, None)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tools, name):
    assert_agreement(tools, FILES[name])


@pytest.mark.parametrize("text", ["--- {a: 1}", "%YAML 1.1\n---\na: 1", 'a: "\\/"'])
def test_valid_yaml_that_only_kubectl_refuses_is_read(tools, text):
    assert (
        kubectl_reads(f"{TEXT}...\n{text}\n".encode() if "---" in text else f"{TEXT}{text}".encode()) is None
    )
    assert list(we_read(text.encode())[0]) == ["a"]


PIECES = [*"0011279_.+-eExXoObBfF:", "0x", "0o", "0b", "e+", "e-3", "inf", "null", "y", "No", "9" * 9, "~"]
LOOKALIKES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
NUMBERS = st.integers(-(2**65), 2**65) | st.floats(allow_nan=False, allow_infinity=False)
PLAIN = (LOOKALIKES | NUMBERS.map(repr)).filter(lambda text: we_read(stream([text])) and text[-1] != ":")
TEXTS = st.text(max_size=8) | st.text(" \t\n\r#:-'\"\\|a\x85\u2028\ufeff", max_size=8) | LOOKALIKES
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e9, 1e9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.just("<<"), inner, max_size=3),
    max_leaves=8,
)


def examples(strategy, count):
    """Draws many seeded values, for one call of kubectl."""
    drawn = []

    @settings(derandomize=True, max_examples=count, deadline=None, phases=[Phase.generate])
    @given(strategy)
    def draw(value):
        drawn.append(value)

    draw()
    return drawn


def test_generated_scalars_agree_as_values_and_keys(tools):
    scalars = examples(PLAIN, 1500)
    assert_agreement(tools, stream(scalars))
    values = [document["v"] for document in we_read(stream(scalars))]
    # kubectl has no text for a null key, nor for an integer that only fits 64 bits unsigned.
    usable = [s for s, v in zip(scalars, values, strict=True) if v is not None and not _unsigned(v)]
    assert_agreement(tools, stream(f"\n  {key}: a" for key in usable))


def _unsigned(value):
    return isinstance(value, float) and 2**63 <= value <= 2**64


@pytest.mark.parametrize("style", ["'", '"', "|", ">"])
def test_generated_documents_agree_in_every_style(tools, style):
    documents = [ENVELOPE | {"v": value, "again": value} for value in examples(VALUES, 200)]
    text = yaml.dump_all(
        documents, Dumper=yaml.CSafeDumper, default_style=style, allow_unicode=True, width=20
    )
    assert_agreement(tools, text.encode())


def test_what_the_writer_writes_both_read_back_unchanged(tools):
    traps = ["y", "n", "1e3", "0o17", "08", "<<", "=", "~", "", ".inf", "---", "a\n---\nb", "a\n\n", "it\\'s"]
    documents = [ENVELOPE | {"v": v} for v in [*examples(VALUES, 500), *traps, *({t: t} for t in traps)]]
    written = write_documents(documents).encode()
    assert we_read(written) == documents
    assert [obj["v"] for obj in kubectl_reads(written)] == [obj["v"] for obj in documents]
