"""Checkpoints that Megatron itself saved: read back, and written again."""

import json

import pytest

import neuronpar as npar
from neuronpar.errors import CheckpointWarning
from neuronpar.formats import distcp
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.layouts.megatron.args.saved import effective
from neuronpar.models import Model
from tests.support import megatron_files as files
from tests.support import reference

CASES = reference.cases("megatron")
VOCABULARY = ("word_embeddings.weight", "output_layer.weight")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def layout_of(case):
    facts = json.loads((case / "case.json").read_text())
    ends = {"qwen3-uneven-pp3-torch": (1, 2), "llama-uneven-pp3-vpp2-torch": (2, 2)}.get(
        case.name, (None, None)
    )
    sequential = case.name == "te-deepseekv3-pp2-ep2-torch"
    return npar.Megatron(
        *(facts[name] for name in ("tp", "pp", "vpp", "ep")),
        None if facts["etp"] == facts["tp"] else facts["etp"],
        facts["format"],
        *ends,
        facts["padded_vocab_size"],
        "te" if case.name.startswith("te-") else "local",
        False if sequential else None,
    )


def real_rows(tensors, case, tp=0, parts=1):
    """Without the vocabulary's padding, which Megatron leaves as it was initialized."""
    layout, vocab = layout_of(case), files.config_of(case / "hf")["vocab_size"]
    rows = max(0, vocab - tp * layout.padded_vocab_size // parts)
    return {name: x[:rows] if name.endswith(VOCABULARY) else x for name, x in tensors.items()}


@each(CASES)
def test_reads_back_bit_for_bit(case, tmp_path):
    report = npar.convert(case / "sharded", tmp_path / "out", config=case / "hf", fsync=False)
    files.assert_same(files.hf_tensors(tmp_path / "out"), files.hf_tensors(case / "hf"))
    assert not report.warnings
    assert any("optimizer" in name for name in report.left_out) == ("optim" in case.name)
    assert npar.open_checkpoint(case / "sharded", case / "hf").layout == layout_of(case)


@each(CASES)
def test_args_settle_the_config(case, tmp_path):
    with pytest.warns(CheckpointWarning, match="derived from its args"):
        npar.convert(case / "sharded", tmp_path / "out", fsync=False)
    files.assert_same(files.hf_tensors(tmp_path / "out"), files.hf_tensors(case / "hf"))
    ours, theirs = files.config_of(tmp_path / "out"), files.config_of(case / "hf")
    shared = {key for key in ours if None not in (ours[key], theirs.get(key))}
    assert {"model_type", "vocab_size", "rope_parameters", "rms_norm_eps", "dtype"} <= shared
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    assert effective(Architecture(Model(ours)).values) == effective(Architecture(Model(theirs)).values)


@each([case for case in CASES if case.name.endswith("-torch")])
def test_each_rank_holds_what_megatron_saved(case):
    layout, model = layout_of(case), Model.from_config(case / "hf")
    folders = sorted(files.iteration(case / "sharded").iterdir())
    ranks = sorted(layout.ranks(model), key=lambda rank: (rank.tp, rank.pp, rank.ep))
    for rank, folder in zip(ranks, folders, strict=True):
        ours = files.as_bits(npar.load_shard(case / "hf", layout, rank))
        theirs = files.rank_tensors(folder)
        files.assert_same(*(real_rows(tensors, case, rank.tp, layout.tp) for tensors in (ours, theirs)))


@each([case for case in CASES if case.name.endswith("-dist") and "singleton" not in case.name])
def test_chunks_and_objects_are_megatrons(case, tmp_path):
    npar.convert(case / "hf", tmp_path / "out", layout_of(case), fsync=False)
    ours, theirs = (
        distcp.read(str(tmp_path / "out/release")),
        distcp.read(str(files.iteration(case / "sharded"))),
    )

    def described(index):
        tensors = {key: tensor for key, tensor in index.tensors.items() if not key.startswith("optimizer.")}
        return {key: (dtype, shape, sorted(chunks)) for key, (dtype, shape, chunks) in tensors.items()}

    assert described(ours) == described(theirs)
    assert {key for key in theirs.objects if "_extra_state" in key} <= set(ours.objects)


def torch_bits(tensor):
    import torch

    return tensor.contiguous().view({2: torch.int16, 4: torch.int32}[tensor.element_size()]).numpy()


@pytest.mark.torch
@each([case for case in CASES if case.name.endswith("-torch")])
def test_torch_reads_the_same_rank_files(case, tmp_path):
    torch = pytest.importorskip("torch")
    from argparse import Namespace

    from neuronpar.formats import torchzip

    layout = layout_of(case)
    npar.convert(case / "hf", tmp_path / "out", layout, fsync=False)
    folders = sorted(files.iteration(case / "sharded").iterdir())
    assert sorted(path.name for path in (tmp_path / "out/release").iterdir()) == [f.name for f in folders]
    for folder in folders:
        with torch.serialization.safe_globals([Namespace]):
            ours = torch.load(
                tmp_path / "out/release" / folder.name / "model_optim_rng.pt", weights_only=True
            )
        theirs = torchzip.read(str(folder / "model_optim_rng.pt"))  # torch would need Megatron's classes
        chunks = [key for key in theirs if key.startswith("model")]
        assert [key for key in ours if key.startswith("model")] == chunks
        for chunk in chunks:
            assert sorted(ours[chunk]) == sorted(theirs[chunk])
            weights = [name for name in theirs[chunk] if "_extra_state" not in name]
            pair = (
                files.as_bits({name: torch_bits(ours[chunk][name]) for name in weights}),
                {name: files.bits(theirs[chunk][name]) for name in weights},
            )
            tp = int(folder.name.split("_")[2])
            files.assert_same(*(real_rows(tensors, case, tp, layout.tp) for tensors in pair))


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each([case for case in CASES if case.name.endswith("-dist") and "singleton" not in case.name])
def test_torch_reads_the_same_global_tensors(case, tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed import checkpoint

    npar.convert(case / "hf", tmp_path / "out", layout_of(case), fsync=False)
    reader = checkpoint.FileSystemReader(tmp_path / "out/release")
    entries = reader.read_metadata().state_dict_metadata
    state = {
        key: torch.full(entry.size, torch.nan, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    checkpoint.load(state, storage_reader=reader, no_dist=True)
    theirs = files.global_tensors(files.iteration(case / "sharded"))
    theirs = {key: x for key, x in theirs.items() if not key.startswith("optimizer.")}
    ours = files.as_bits({key: torch_bits(tensor) for key, tensor in state.items()})
    files.assert_same(real_rows(ours, case), real_rows(theirs, case))


@pytest.mark.parametrize("format", ["torch_dist", "torch"])
def test_neuron_goes_straight_to_megatron_and_back(format, tmp_path):
    case = reference.ROOT / "neuron/llama-tp4-kvrep-fuseqkv"
    layout = npar.Megatron(tp=2, format=format)
    npar.convert(case / "sharded", tmp_path / "megatron", layout, config=case / "hf", fsync=False)
    assert npar.verify(tmp_path / "megatron", case / "hf")
    npar.convert(tmp_path / "megatron", tmp_path / "neuron", npar.Neuron(tp=4, fuse_qkv=True), fsync=False)
    assert npar.verify(tmp_path / "neuron", case / "hf")
