import json

import pytest

from neuronpar.formats.tokenizers import token_count

BPE = {"model": {"vocab": {"a": 0, "b": 9}}}


@pytest.fixture
def count(tmp_path):
    def of(**files):
        for name, content in files.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return token_count({f"{name}.json": str(tmp_path / name) for name in files})

    return of


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 0),
        ({"tokenizer": BPE}, 10),
        ({"tokenizer": {"model": {"vocab": [["a", -1.0], ["b", -2.0], ["c", -3.0]]}}}, 3),
        ({"tokenizer": {"added_tokens": [{"id": 14}, {"id": 2}], **BPE}}, 15),
        ({"tokenizer": BPE, "tokenizer_config": {"added_tokens_decoder": {"100": {}, "20": {}}}}, 101),
        ({"tokenizer": BPE, "added_tokens": {"<pad>": 11}}, 12),
        ({"generation_config": {"eos_token_id": 50}}, 0),
    ],
)
def test_the_largest_id_in_any_file_decides(count, files, expected):
    assert count(**files) == expected


def test_a_large_tokenizer_is_judged_by_its_added_tokens(count):
    vocab = {f"token{i}": i for i in range(200_000)}
    added = [{"id": 200_004, "content": 'é"]'}]
    assert count(tokenizer={"added_tokens": added, "model": {"vocab": vocab}}) == 200_005


@pytest.mark.parametrize("content", ["", "[1]", "{}", '{"model": {"vocab": {"a": "b"}}}', '{"model": null}'])
def test_a_file_that_cannot_be_understood_says_nothing(count, content):
    assert count(tokenizer=content, added_tokens={"<pad>": 4}) == 5
