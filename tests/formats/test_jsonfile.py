import json

import pytest

from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile, limits

VALUE = {"name": "模型 é", "sizes": [1, 2.5, None], "limit": float("inf")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(VALUE, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert jsonfile.read(str(path)) == VALUE


def test_dumps_keeps_order_and_ends_its_line():
    assert jsonfile.dumps({"b": 1, "a": "é"}) == b'{\n  "b": 1,\n  "a": "\\u00e9"\n}\n'


def nested(levels):
    return b'{"a":' * levels + b"1" + b"}" * levels


MALFORMED = {
    "empty": (b"", "empty"),
    "syntax": (b'{\n"a": 1,\n"b" 2}', "line 3"),
    "not_an_object": (b"[1]", "list"),
    "latin1": (b'{"a": "\xe9"}', "byte 7"),
    "long_number": (b'{"a": ' + b"1" * 5000 + b"}", "digits"),
    "nested_past_the_limit": (nested(limits.NESTING + 1), "nests"),
    "nested_past_the_stack": (nested(200_000), "nests"),
    "case_04_git_lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "case_04_html_page": (b"<html>", "HTML"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(name):
    data, words = MALFORMED[name]
    with pytest.raises(CheckpointError, match=rf"config\.json .*{words}"):
        jsonfile.loads(data, "config.json")


def test_nesting_at_the_limit_reads():
    assert "a" in jsonfile.loads(nested(limits.NESTING), "config.json")
