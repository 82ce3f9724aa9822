import os

import numpy
import pytest

from neuronpar import dtypes
from neuronpar.errors import CheckpointError
from neuronpar.formats import distcp, pickles, safetensors
from neuronpar.formats.distcp import Chunk
from neuronpar.formats.pickles import Global
from tests.formats.files import content, entry, tensor_bytes, view_bytes, write_all
from tests.support import reference

TOP, BOTTOM, STEP = entry("top"), entry("bottom"), entry("step", "int64", ())
FILES = {
    "__0_0.distcp": [Chunk("w", (4, 3), (0, 0), TOP)],
    "__1_0.distcp": [Chunk("w", (4, 3), (2, 0), BOTTOM)],
    "__2_0.distcp": [Chunk("optimizer.step", (), (), STEP)],
}
OBJECTS = {"w._extra_state/shard_0_1": [None], "100%": {"lr": 0.5}, "equal": {"lr": 0.5}}
quiet = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def folder(tmp_path):
    return write_all(distcp.frames(FILES, OBJECTS), tmp_path)


def assemble(index, key):
    dtype, shape, _ = index.tensors[key]
    whole = numpy.zeros(shape, f"V{dtype.size}")
    for offsets, view in index.chunks(key):
        box = tuple(slice(at, at + size) for at, size in zip(offsets, view.shape, strict=True))
        whole[box] = numpy.frombuffer(view_bytes(view), whole.dtype).reshape(view.shape)
    return whole.tobytes()


@pytest.mark.parametrize(
    "case",
    [case for case in reference.cases("megatron") if case.name.endswith("-dist")],
    ids=lambda c: c.name,
)
def test_megatron_folders(case):
    (metadata,) = (case / "sharded").glob("*/.metadata")
    index = distcp.read(str(metadata.parent))
    expected = safetensors.read(str(case / "hf" / "model.safetensors"))
    assert assemble(index, "decoder.final_layernorm.weight") == view_bytes(expected["model.norm.weight"])
    embedding = assemble(index, "embedding.word_embeddings.weight")
    assert embedding.startswith(view_bytes(expected["model.embed_tokens.weight"]))
    assert all(type(index.object(key)) is list for key in index.objects)


def test_items_are_read_only_on_demand(folder):
    os.remove(f"{folder}/__2_0.distcp")
    index = distcp.read(folder)
    dtype, shape, boxes = index.tensors["w"]
    assert (dtype, shape, list(boxes)) == (dtypes.FLOAT32, (4, 3), [((0, 0), (2, 3)), ((2, 0), (2, 3))])
    assert assemble(index, "w") == content(TOP) + content(BOTTOM)
    assert {key: index.object(key) for key in index.objects} == OBJECTS
    with pytest.raises(CheckpointError, match=r"__2_0\.distcp is missing"):
        index.chunks("optimizer.step")


def test_truncated_file(folder):
    os.truncate(f"{folder}/__1_0.distcp", 100)
    with pytest.raises(CheckpointError, match=r"__1_0\.distcp is truncated.* 100 bytes"):
        distcp.read(folder).chunks("w")


def test_metadata_is_written_last_and_objects_need_no_tensors(tmp_path):
    frames = distcp.frames({}, OBJECTS)
    assert list(frames) == ["__0_0.distcp", ".metadata"]
    assert distcp.read(write_all(frames, tmp_path)).object("100%") == {"lr": 0.5}


@pytest.mark.parametrize(
    "chunk",
    [Chunk("w", (4, 3), (0, 0), TOP), Chunk("w", (5, 3), (2, 0), TOP), Chunk("v", (1, 2, 3), (0, 0, 0), TOP)],
    ids=["same_offsets", "other_shape", "other_rank"],
)
def test_inconsistent_chunks_are_not_written(chunk):
    with pytest.raises(ValueError, match="chunk"):
        distcp.frames({"a": [*FILES["__0_0.distcp"], chunk]}, {})


# Which record of `.metadata` gets which field, and what the error then says.
MALFORMED = {
    "no_storage_data": ("root", "storage_data", None, "lacks"),
    "key_not_text": ("root", "state_dict_metadata", {1: None}, "not text"),
    "entry_not_a_record": ("root", "state_dict_metadata", {"w": 1}, "tensor w: its entry"),
    "no_properties": ("tensor", "properties", None, "no dtype"),
    "negative_shape": ("tensor", "size", (-4, 3), "shape"),
    "chunk_not_a_record": ("tensor", "chunks", [1], "a chunk"),
    "chunk_outside": ("chunk", "offsets", (3, 0), r"no chunk \[2, 3\] at \[3, 0\]"),
    "chunk_of_another_rank": ("chunk", "sizes", (6,), "no chunk"),
    "chunk_unlike_its_item": ("chunk", "sizes", (1, 3), r"holds float32 \[2, 3\]"),
    "chunk_with_no_place": ("index", "offset", (1, 1), "does not say where"),
    "index_without_key": ("index", "fqn", [], "no key"),
    "absolute_file": ("place", "relative_path", "/elsewhere", "not a plain name"),
    "file_in_the_parent": ("place", "relative_path", "../__0_0.distcp", "not a plain name"),
    "negative_place": ("place", "offset", -1, "damaged"),
    "shifted_place": ("place", "offset", 1, "does not start as a zip"),
    "short_place": ("place", "length", 300, "truncated"),
    "transformed": ("place", "transform_descriptors", ["stream.zstd/1"], "compressed"),
}


def edited(folder, edit):
    with open(f"{folder}/.metadata", "rb") as file:
        root = pickles.loads(file.read(), "")
    tensor = root.state["state_dict_metadata"]["w"]
    index, place = next(iter(root.state["storage_data"].items()))
    edit({"root": root, "tensor": tensor, "chunk": tensor.state["chunks"][0], "index": index, "place": place})
    return distcp.Index(folder, pickles.dumps(root))


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(folder, name):
    record, field, value, words = MALFORMED[name]
    with pytest.raises(CheckpointError, match=words) as caught:
        edited(folder, lambda records: records[record].state.update({field: value})).chunks("w")
    assert folder in str(caught.value)


def test_a_type_we_lack_fails_only_when_used(folder):
    def edit(records):
        records["tensor"].state["properties"].state = {"dtype": Global("torch", "complex128")}

    index = edited(folder, edit)
    assert view_bytes(index.chunks("optimizer.step")[0][1]) == content(STEP)
    with pytest.raises(CheckpointError, match=r"torch\.complex128"):
        index.chunks("w")


@pytest.mark.torch
@quiet
def test_torch_loads_what_we_write(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed import checkpoint

    rows = [Chunk("rows", (300, 2), (i, 0), entry(f"row{i}", "bfloat16", (1, 2))) for i in range(300)]
    folder = write_all(distcp.frames({**FILES, "__3_0.distcp": rows[::-1]}, OBJECTS), tmp_path)
    state = {"w": torch.zeros(4, 3), "optimizer.step": torch.tensor(0), "100%": None, "equal": None}
    state["rows"] = torch.zeros(300, 2, dtype=torch.bfloat16)
    checkpoint.load(state, checkpoint_id=folder)
    assert tensor_bytes(state["w"]) == content(TOP) + content(BOTTOM)
    assert tensor_bytes(state["optimizer.step"]) == content(STEP)
    assert tensor_bytes(state["rows"]) == b"".join(content(row.entry) for row in rows)
    assert state["100%"] == state["equal"] == {"lr": 0.5}


@pytest.mark.torch
@quiet
def test_we_read_what_torch_writes(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed import checkpoint

    tensors = {"turned": torch.rand(30, 50).T, "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    checkpoint.save({**tensors, "note": "text"}, checkpoint_id=tmp_path)
    index = distcp.read(str(tmp_path))
    assert {key: assemble(index, key) for key in index.tensors} == {
        key: tensor_bytes(tensor) for key, tensor in tensors.items()
    }
    assert (index.objects, index.object("note")) == (["note"], "text")
