import shutil
import sys
import types

import pytest

from neuronpar.errors import CheckpointError
from neuronpar.formats import pickles, safetensors, torchzip, xser
from neuronpar.formats.pickles import Global, Record
from tests.formats.files import content, entry, tensor_bytes, view_bytes, write, write_all
from tests.support import reference

NORM = "model.norm.weight"
EMBEDDING = entry("embedding", "bfloat16", (4, 2))
STATE = {"embedding": EMBEDDING, "nested": {"norm": entry("norm"), "step": 3}, "head": EMBEDDING}


def reference_to(tid):
    return Record(Global("torch_xla.utils.serialization", "TensorReference"), (), {"tid": tid})


@pytest.fixture
def saved(tmp_path):
    write_all(xser.frames(STATE, "model/rank.pt"), tmp_path)
    return tmp_path / "model" / "rank.pt"


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("llama-tp2-tied", "dp_rank_00_tp_rank_01_pp_rank_00.pt"),
        ("legacy-0.0.21-tp2", "tp_rank_01_pp_rank_00"),
    ],
)
def test_upstream_files(case, pattern):
    folder = reference.ROOT / "neuron" / case
    (path,) = (folder / "sharded").rglob(pattern)
    state = xser.read(str(path))
    expected = safetensors.read(str(folder / "hf" / "model.safetensors"))
    state = state.get("model", state)
    assert view_bytes(xser.as_view(state[NORM])) == view_bytes(expected[NORM])
    whole = view_bytes(expected["model.embed_tokens.weight"])
    assert view_bytes(xser.as_view(state["model.embed_tokens.weight"])) == whole[len(whole) // 2 :]


def test_a_tied_tensor_gets_one_file():
    assert list(xser.frames(STATE, "r.pt")) == [
        "r.pt.tensors/tensor_0.pt",
        "r.pt.tensors/tensor_1.pt",
        "r.pt.info.pt",
        "r.pt",
    ]


def test_tensor_files_are_opened_only_on_demand(saved):
    (saved.parent / "rank.pt.tensors" / "tensor_1.pt").unlink()
    (saved.parent / "rank.pt.info.pt").unlink()
    state = xser.read(str(saved))
    assert view_bytes(state["head"].view()) == content(EMBEDDING)
    assert xser.as_view(state["nested"]["step"]) is None
    with pytest.raises(CheckpointError, match=r"tensor_1\.pt is missing"):
        state["nested"]["norm"].view()


def test_inline_tensors_beside_references(saved):
    write(torchzip.frame({"inline": entry("inline"), "outside": reference_to(0)}), saved)
    found = [view_bytes(xser.as_view(value)) for value in xser.read(str(saved)).values()]
    assert found == [content(entry("inline")), content(EMBEDDING)]


@pytest.mark.parametrize("tid", ["../../x", -1, None, True, 1 << 900], ids=lambda tid: str(tid)[:8])
def test_an_id_is_a_small_number(saved, tid):
    write(torchzip.pack(pickles.dumps(reference_to(tid))), saved)
    with pytest.raises(CheckpointError, match="no valid tensor id"):
        xser.read(str(saved)).view()


def test_a_tensor_file_that_holds_no_tensor(saved):
    shutil.copy(saved, f"{saved}.tensors/tensor_0.pt")
    with pytest.raises(CheckpointError, match=r"tensor_0\.pt should hold one tensor"):
        xser.read(str(saved))["head"].view()


@pytest.mark.torch
def test_torch_loads_every_file(saved, monkeypatch):
    torch = pytest.importorskip("torch")
    for name in ("torch_xla", "torch_xla.utils", "torch_xla.utils.serialization"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules[name].TensorReference = type("TensorReference", (), {})
    state = torch.load(saved, weights_only=False)
    assert [vars(state[key]) for key in ("embedding", "head")] == [{"tid": 0}, {"tid": 0}]
    assert state["embedding"] is not state["head"]  # torch_xla pairs references and tensors by position
    assert vars(state["nested"]["norm"]) == {"tid": 1}
    info = torch.load(f"{saved}.info.pt", weights_only=True)
    assert info[0] == {"dtype": torch.bfloat16, "shape": torch.Size([4, 2]), "expert_model_parallel": False}
    tensor = torch.load(f"{saved}.tensors/tensor_0.pt", weights_only=True, mmap=True)
    assert (tensor.dtype, tensor.shape, tensor_bytes(tensor)) == (torch.bfloat16, (4, 2), content(EMBEDDING))
