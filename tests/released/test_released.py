"""What release 47f07be wrote is still written, and what it stored still opens."""

import shutil
from pathlib import Path

import pytest

import neuronpar as npar
from neuronpar.layouts.megatron.args import flags
from tests.released import outputs
from tests.released.record import HALF, STORED, stop_the_clock
from tests.support.folders import read_json, snapshot

RELEASE = Path(__file__).with_name("47f07be")
pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(RELEASE.with_suffix(".zip"), folder)
    stop_the_clock(folder / "llama")
    return folder


@pytest.fixture
def released_args(monkeypatch):
    """Megatron's saved args without what they have gained for Megatron-Bridge's loader."""
    saved_args = flags.saved_args
    gained = (
        "overlap_p2p_comm", "bias_swiglu_fusion", "init_method_xavier_uniform", "init_model_with_meta_device",
        "mtp_num_layers", "fp16_lm_cross_entropy",
    )  # fmt: skip

    def as_released(*given):
        args = saved_args(*given) | {"tokenizer_type": None}
        for name in gained:
            del args[name]
        return args

    monkeypatch.setattr(flags, "saved_args", as_released)


@pytest.mark.usefixtures("released_args")
@pytest.mark.parametrize("source", outputs.SOURCES)
def test_every_family_and_layout_gives_the_same_bytes(source, tmp_path):
    assert outputs.digests(source, tmp_path) == read_json(RELEASE.with_suffix(".json"))[source]


@pytest.mark.parametrize(("source", "number"), [(s, n) for s in STORED for n in range(len(STORED[s]))])
def test_a_stored_checkpoint_opens_whole(stored, source, number):
    assert npar.verify(stored / f"{source}-{number}", stored / source)


def test_a_half_finished_conversion_resumes(stored, out):
    assert npar.convert(stored / "llama", stored / "conversion", HALF, resume=True).resumed_files == 3
    npar.convert(stored / "llama", out, HALF)
    assert snapshot(stored / "conversion") == snapshot(out)


def test_one_whose_heads_are_now_ordered_otherwise_does_not(stored):
    with pytest.raises(npar.OutputError, match="qkv_order"):
        npar.convert(
            stored / "llama", stored / "conversion in another order", STORED["llama"][0], resume=True
        )


@pytest.mark.parametrize(("name", "to"), [("save", None), ("save to hf", "hf")])
def test_a_half_finished_save_is_completed(stored, out, name, to):
    model = stored / "llama"
    for rank in (npar.Rank(0, 1), npar.Rank(1, 0)):
        shard = npar.load_shard(model, HALF, rank)
        saved = npar.save_shard(shard, stored / name, HALF, rank, model, to=to, save_id=7)
    assert saved.complete
    npar.convert(model, out, to or HALF)
    assert snapshot(stored / name) == snapshot(out)
