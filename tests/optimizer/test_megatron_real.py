"""megatron-core trains and saves in each form, goes on from ours at other sizes, and arrives where it would have."""

import warnings
from dataclasses import replace

import pytest

import neuronpar as npar
from neuronpar.testing.generate import generate
from tests.optimizer.helpers import MOMENTS, state
from tests.support.folders import assert_same
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("megatron.core")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from safetensors.torch import load_file  # noqa: E402

from tests.support import megatron_cpu  # noqa: E402
from tests.support.gradients import gradient, save_gradients  # noqa: E402

MODELS = {
    "qwen2": {"tie_word_embeddings": True, "vocab_size": 53, "hidden_size": 24, "intermediate_size": 20},
    "qwen3": {},
    "qwen2_moe": {"moe_intermediate_size": 6},
    "qwen3_moe": {},
    "deepseek_v3": {"n_shared_experts": 1, "routed_scaling_factor": 1.0},
}
_STATED = {"rms_norm_eps": 1e-6, "rope_theta": 1e4}
M = npar.Megatron
LOCAL, LEGACY = {"spec": "local"}, {"format": "torch"}
# The model; the layout, form and bucket size that save; the layout and form that go on.
RUNS = {
    "buckets": ("qwen2", M(tp=2, pp=2), "dp_reshardable", 700, M(**LOCAL), "dp_reshardable"),
    "no args": ("qwen3", M(tp=2, **LOCAL), "dp_reshardable", 3000, M(pp=2), "plain"),
    "experts": ("qwen2_moe", M(ep=2, **LOCAL), "dp_reshardable", 900, M(tp=2, pp=2, **LOCAL), "dp_reshardable"),
    "latent": ("deepseek_v3", M(pp=2, ep=2), "dp_reshardable", None, M(tp=2, ep=4, etp=1), "dp_reshardable"),
    "cut experts": ("qwen3_moe", M(tp=2, ep=2), "dp_reshardable", None, M(ep=4, **LOCAL), "fully_reshardable"),
    "reshardable": ("qwen3_moe", M(ep=4), "fully_reshardable", None, M(tp=2), "dp_reshardable"),
    "gathered": ("qwen2", M(pp=2, **LOCAL), "dp_zero_gather_scatter", 700, M(tp=2), "dp_reshardable"),
    "plain": ("qwen3_moe", M(ep=2, **LOCAL), "plain", None, M(pp=2, ep=2), "dp_reshardable"),
    "legacy": ("qwen2", M(pp=2, **LEGACY), "legacy", 700, M(tp=2, pp=2), "plain"),
    "legacy experts": ("qwen2_moe", M(ep=2, **LOCAL, **LEGACY), "legacy", 900, M(**LOCAL), "dp_reshardable"),
    "legacy plain": ("qwen2_moe", M(ep=2, pp=2, **LOCAL, **LEGACY), "plain", None, M(ep=4, **LOCAL), "plain"),
}  # fmt: skip


def _train_convert_and_resume(root, name):
    import torch.distributed as dist

    from tests.support.megatron_training import Run

    warnings.simplefilter("ignore")
    family, first, form, bucket, second, resumed_form = RUNS[name]
    hf, own = root / family, root / name
    first, second = replace(first, padded_vocab_size=104), replace(second, padded_vocab_size=112)
    run = Run(hf / "hf", first, form, bucket)
    for step in (0, 1):
        run.step(hf / str(step))
    run.save(own / "stopped", with_args=name != "no args")
    if dist.get_rank() == 0:
        npar.convert(own / "stopped", own / "ours", second, config=hf / "hf", optimizer=True, fsync=False)
    dist.barrier()
    run = Run(hf / "hf", second, resumed_form)
    run.load(own / "ours")
    run.step(hf / "2")
    run.save(own / "resumed")


def _unbroken(hf, steps):
    """On whole tensors, with no Megatron and no neuronpar."""
    from math import cos, pi

    from tests.support.megatron_training import FusedAdam

    weights = {n: x.float() for n, x in load_file(hf / "model.safetensors").items() if "correction" not in n}
    groups = [
        {"params": [x for x in weights.values() if (x.ndim > 1) == bool(decay)], "weight_decay": decay}
        for decay in (0.1, 0.0)
    ]
    optimizer = FusedAdam(groups, 0.01, (0.9, 0.95), 1e-8, 0.0)
    for step in range(steps):
        for group in groups:
            group["lr"] = 0.001 + 0.5 * (cos(pi * step / 10) + 1) * 0.009
        for name, x in weights.items():
            x.grad = gradient(name, x.shape, step)
        optimizer.step()
    moments = {
        f"{n}:{kind}": optimizer.state[x][kind].numpy() for n, x in weights.items() for kind in MOMENTS
    }
    return moments | {f"{name}:master": x.numpy() for name, x in weights.items()}


def _run(root, name):
    _train_convert_and_resume(root, name)
    return [_unbroken(root / RUNS[name][0] / "hf", steps) for steps in (2, 3)]


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_at_other_sizes_as_if_unbroken(tmp_path, name):
    family = RUNS[name][0]
    hf = tmp_path / family / "hf"
    generate(hf, family, **_STATED, **MODELS[family])
    for step in range(3):
        save_gradients(hf, hf.parent / str(step), step)
    expected = run_on_ranks(_run, 4, tmp_path, name, preload=megatron_cpu.PRELOAD)[0]
    for saved, wanted in zip(("stopped", "resumed"), expected, strict=True):
        assert_same(state(tmp_path / name / saved, (*MOMENTS, "master"), config=hf), wanted)
