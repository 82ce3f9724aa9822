"""Conversions of every family to every layout, and a digest of what each writes. It uses only public names."""

import hashlib
import warnings

import numpy as np

import neuronpar as npar
from neuronpar import HuggingFace, Megatron, Neuron
from neuronpar.testing import tiny_checkpoint
from tests.support.folders import BF16, FP8, edit_json, edit_weights, load, read_json, save_file, snapshot

FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "granite", "phi3", "gemma2", "gemma3_text", "gpt2", "mixtral",
    "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss", "llama4_text",
)  # fmt: skip
LAYOUTS = {
    "hf": HuggingFace(),
    "hf split": HuggingFace("pytorch", "20kB"),
    "hf fused": HuggingFace(experts="fused"),
    "neuron": Neuron(tp=2, pp=2),
    "neuron copied": Neuron(tp=4, fuse_qkv=True, xser=False),
    "nxd": Neuron(tp=4, format="nxd", kv_order="blocked", fuse_gate_up=False, xser=False),
    "torch_dist": Megatron(tp=2, pp=2),
    "torch_dist experts": Megatron(tp=2, ep=2, etp=1),
    "torch": Megatron(tp=2, pp=2, format="torch"),
    "torch local": Megatron(tp=4, format="torch", spec="local", padded_vocab_size=100),
    "torch experts": Megatron(ep=2, format="torch"),
}
# torch_dist has gained an object for the newest Megatron. The way back checks the index that lists it.
GROWN = ("release/.metadata", "release/__0_5.distcp")


def _tower(folder):
    config = read_json(tiny_checkpoint(folder, "qwen3") / "config.json")
    tensors = {f"language_model.{name}": x for name, x in load(folder).items()}
    save_file({**tensors, "vision_tower.weight": np.arange(6).astype(BF16)}, folder / "model.safetensors")
    edit_json(folder / "config.json", *config, model_type="llava", text_config=config)


def _fp8(folder):
    changes = {}
    for name, x in load(tiny_checkpoint(folder)).items():
        if "proj" in name:
            scales = np.arange(x.size // 16, dtype="f4").reshape(len(x) // 4, -1) / 8
            changes |= {name: x.astype(FP8), name + "_scale_inv": scales}
    edit_weights(folder, changes)
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]}
    )


def _adapter(folder):
    tensors = {}
    for name, x in load(tiny_checkpoint(folder.with_name("base"))).items():
        if "proj" in name:
            stem = "base_model.model." + name.removesuffix("weight")
            tensors[stem + "lora_A.weight"] = np.arange(2 * x.shape[1], dtype="f4").reshape(2, -1)
            tensors[stem + "lora_B.weight"] = np.ascontiguousarray(x[:, :2])
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')


SOURCES = {family: lambda folder, family=family: tiny_checkpoint(folder, family) for family in FAMILIES} | {
    "tied with biases": lambda f: tiny_checkpoint(
        f, tie_word_embeddings=True, attention_bias=True, mlp_bias=True
    ),
    "tower": _tower,
    "fp8": _fp8,
    "adapter": _adapter,
}


def digest(folder):
    state = hashlib.sha256()
    for name, data in sorted(snapshot(folder).items()):
        if name not in GROWN:
            state.update(f"{name} {len(data)}\n".encode() + data)
    return state.hexdigest()[:16]


def digests(source, scratch):
    """For each layout, the digests of the output and of the way back from it, or else "refused"."""
    SOURCES[source](scratch / "source")
    config = scratch / "base" if source == "adapter" else None
    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", npar.CheckpointWarning)
        for name, layout in LAYOUTS.items():
            try:
                npar.convert(scratch / "source", scratch / name, layout, config=config, fsync=False)
            except npar.LayoutError:
                found[name] = "refused"
                continue
            npar.convert(scratch / name, scratch / f"{name} back", dtype="fp32", fsync=False)
            found[name] = f"{digest(scratch / name)} {digest(scratch / f'{name} back')}"
    found["fingerprint"] = npar.inspect(scratch / "source", fingerprint=True).fingerprint
    return found
