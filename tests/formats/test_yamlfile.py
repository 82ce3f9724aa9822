"""Our reader against PyYAML, on what its safe dumper writes."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuronpar import CheckpointError
from neuronpar.formats import limits, yamlfile
from tests.support import reference

TEXT = st.text(" \n\t'\"#:-\\{[&*!|>é€a1.", max_size=120) | st.sampled_from(
    ["null", "1e-06", "1.0", "no", "~"]
)
SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | TEXT
KEYS = st.text(" :#'a_1.", min_size=1, max_size=8) | st.integers(0, 9)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


def loads(text):
    return yamlfile.loads(text.encode(), "run.yaml")


@pytest.mark.parametrize(
    "path", sorted(reference.ROOT.glob("bridge/*/sharded/*/run_config.yaml")), ids=lambda path: path.parts[-4]
)
def test_bridges_files_read_as_in_pyyaml(path):
    yaml = pytest.importorskip("yaml")
    assert repr(yamlfile.read(str(path))) == repr(yaml.safe_load(path.read_text()))


@settings(max_examples=150, deadline=None)
@given(VALUES, st.booleans(), st.sampled_from([False, None]))
def test_whatever_pyyaml_dumps_reads_back(value, unicode, flow):
    yaml = pytest.importorskip("yaml")
    document = {"first": value, "shared": {"again": [value]}}  # a container that recurs gets an anchor
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=unicode, default_flow_style=flow)
    assert repr(loads(text)) == repr(document), text


@settings(max_examples=100, deadline=None)
@given(TEXT | st.text(max_size=8), SCALARS | st.text(max_size=8) | st.lists(SCALARS, max_size=3))
def test_what_we_dump_reads_back_in_pyyaml(key, value):
    yaml = pytest.importorskip("yaml")
    document = {"outer": {key[:20]: value}}
    text = yamlfile.dumps(document).decode()
    assert repr(yaml.safe_load(text)) == repr(loads(text)) == repr(document), text


def test_a_file_edited_by_hand_reads():
    text = (
        "---\n# a remark\nmodel: !!python/object:os.system\n  base: 1.0e+6  # raised\n  layers: [0, 1]\n"
        "  window:\n    - 3\n    - {a: 'b'}\n  template: |\n    one\n      # two\n\n  off: False\n"
    )
    model = {
        "base": 1e6,
        "layers": [0, 1],
        "window": [3, {"a": "b"}],
        "template": "one\n  # two\n",
        False: False,
    }
    assert loads(text.replace("\n", "\r\n")) == {"model": model}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not hold a mapping"),
        ("- 1", "not hold a mapping"),
        ("a: 1\n  b: 2", "indented as if"),
        ("a:\n    b: 1\n  c: 2", "line 3, a line belongs to nothing"),
        ("a: 'open\nb: 1", "does not end"),
        ("a: [1, 2", "value is missing"),
        ("a: {1}", "has no key"),
        ("a: *b", "no anchor"),
        ('a: "\\q"', "unknown escape"),
        ("a: " + "[" * 200, "nests deeper"),
        ("a:\n" + "- " * 200, "nests deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_malformed_is_refused_with_its_reason(text, message):
    with pytest.raises(CheckpointError, match=f"run.yaml is not usable YAML: .*{message}"):
        loads(text)


def test_aliases_are_shared_and_long_lines_take_no_time():
    start = time.process_time()
    text = "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i}\n- *a{i - 1}\n- *a{i - 1}\n" for i in range(1, 200))
    found = loads(text)
    assert found["a199"][0] is found["a198"]
    for filler in (" ", ":", "1", "1_", "'", "a b"):
        assert loads(f"a: [x{filler * 100_000}y]")["a"][0].endswith("y")
    assert time.process_time() - start < 5


def test_a_file_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "big.yaml").write_bytes(b"#" * (limits.YAML_BYTES + 1))
    with pytest.raises(CheckpointError, match="the limit for such a file"):
        yamlfile.read(str(tmp_path / "big.yaml"))
