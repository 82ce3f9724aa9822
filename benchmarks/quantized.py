"""Dequantizing MXFP4 and INT4, beside the formulas of the libraries that define them."""

import json
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, table
from benchmarks.process import remove

FOLDER = models.SCRATCH / "quantized"


def int4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = torch.empty(packed.shape[0], packed.shape[1] * 8, dtype=torch.int32)
    for i in range(8):
        codes[:, i::8] = (packed >> 4 * i) & 15
    values = (codes - 8).to(torch.int8).unflatten(1, (scales.shape[1], -1))
    return (values.to(scales.dtype) * scales[..., None]).flatten(1)


def beside(
    label: str,
    stated: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    name: str,
    formula: Callable[[], torch.Tensor],
) -> Figure:
    FOLDER.mkdir(parents=True, exist_ok=True)
    save_file(tensors, FOLDER / "model.safetensors")
    (FOLDER / "config.json").write_text(json.dumps({"quantization_config": stated}))
    lazy = npar.open_checkpoint(FOLDER, dtype="bf16", framework="torch")[name]
    assert torch.equal(lazy[...], formula())
    ours, theirs = (
        min(timeit.repeat(call, number=1, repeat=5)) * 1e3 for call in (lambda: lazy[...], formula)
    )
    remove(FOLDER)
    label = f"{label} to {lazy.nbytes / 1e6:.0f} MB"
    return Figure(label, ours, "ms", "torch", theirs, "at least 5x as fast", 5 * ours <= theirs)


def figures() -> Iterator[Figure]:
    blocks = torch.randint(256, (32, 5760, 90, 16), dtype=torch.uint8)
    exponents = torch.randint(115, 125, blocks.shape[:-1], dtype=torch.uint8)
    yield beside(
        "MXFP4, a layer of gpt-oss-20b's experts",
        {"quant_method": "mxfp4"},
        {"experts_blocks": blocks, "experts_scales": exponents},
        "experts",
        lambda: convert_moe_packed_tensors(blocks, exponents),
    )
    packed = torch.randint(-(2**31), 2**31, (2048, 7168 // 8), dtype=torch.int32)
    scales = torch.rand(2048, 7168 // 32).bfloat16()
    scheme = {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}
    yield beside(
        "INT4, a matrix of a Kimi-K2 expert",
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}},
        {
            "up.weight_packed": packed,
            "up.weight_scale": scales,
            "up.weight_shape": torch.tensor([2048, 7168]),
        },
        "up.weight",
        lambda: int4(packed, scales),
    )


def measure() -> list[Figure]:
    return list(figures())


if __name__ == "__main__":
    print(table(measure()))
