"""Gradients that depend only on a step and a name, so that every trainer can be given the same."""

import zlib

import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor


def gradient(name, shape, step):
    """Exact in bfloat16."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{step} {name}".encode()))
    return torch.randn(shape, generator=generator).bfloat16().float()


def save_gradients(model, folder, step):
    """As a checkpoint of the Hugging Face folder `model`, which any layout can then cut."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    weights = load_file(model / "model.safetensors")
    save_file(
        {name: gradient(name, x.shape, step) for name, x in weights.items()}, folder / "model.safetensors"
    )


def step(model, optimizer, number):
    """One step of a plain or FSDP2 model."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = gradient(name, parameter.shape, number).to(parameter.dtype)
            if isinstance(parameter, DTensor):
                own = distribute_tensor(own, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = own
    optimizer.step()
