"""The files beside a checkpoint that are neither read nor copied."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import replace

from neuronpar import storage
from neuronpar.checkpoint import manifest, run_record
from neuronpar.errors import listing
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER, TRAINERS
from neuronpar.layouts.neuron.folder import ADAPTER_SHARDS, DEFAULT_ADAPTER
from neuronpar.layouts.optimizer import trainer_files
from neuronpar.layouts.vendor.params import PARAMS
from neuronpar.models.config import ADAPTER_CONFIG
from neuronpar.storage.side_files import is_tokenizer, matches

# DeepSpeed's shards have the optimizer.
_OPTIMIZER = ("optimizer*", "optim", "optim_*", "global_step*", run_record.FOLDER)
_TRAINER = (
    "scheduler*", "scaler*", "rng_state*", "random_states*", "trainer_state.json", "training_args.*",
    "user_content.pt", "extra_state_*", "custom_checkpoint_*", "sampler*", "data.pt", "*train_state.pt", "latest",
    "trn_config.json", "checkpoint", "done",
)  # fmt: skip
_COPIES = (
    "model.*", "model-*", "pytorch_model*", "diffusion_pytorch_model*", "consolidated*", "original", "shards",
    "metal", "tf_model*", "flax_model*", "rust_model*", "onnx", "openvino*", "coreml", "*.gguf", "*.onnx", "*.tflite",
)  # fmt: skip
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_COPY = "another copy of the weights"
_ADAPTER = "part of an adapter, not of the model"
_UNKNOWN = "not known to belong to the model"


def with_unread(contents: Contents, used: Iterable[str]) -> Contents:
    """Lists what the checkpoint's folder has besides its weights, its side files and the `used` paths."""
    root = contents.root.rstrip("/") + "/"
    copied = [path for path in contents.side_files.values() if isinstance(path, str)]
    taken = {path.removeprefix(root).partition("/")[0] for path in (*contents.files, *copied, *used)}
    taken |= {contents.model.config_name, manifest.MANIFEST, "lost+found"}
    taken.update(name.rstrip("/") for name in contents.left_out)
    if contents.training:
        taken.update((run_record.FOLDER, *contents.training.file_names))
        taken.update(name for name in storage.listdir(root) if name in trainer_files.REMADE)
    reasons = {
        name: _reason(name, contents)
        for name in storage.listdir(root)
        if name not in taken and name[0] != "."
    }
    weights = [name for name, why in reasons.items() if why is _UNKNOWN and name.endswith(_WEIGHTS)]
    warning = f"{listing(weights)} in {contents.root} may hold weights too, and will not be read or copied"
    found = contents.said(left_out=reasons, warnings=[warning] if weights else [])
    if storage.basename(contents.root) == DEFAULT_ADAPTER:  # whose trainer saves its other files beside it
        above = replace(found, root=storage.parent(contents.root))
        return replace(with_unread(above, [contents.root]), root=contents.root)
    return found


def adapter_beside(contents: Contents) -> str | None:
    """The option that merges an adapter which lies in a model's own folder and is left out."""
    names = [name for name, why in contents.left_out.items() if why == _ADAPTER]
    weights = [storage.join(contents.root, name) for name in names if name != ADAPTER_CONFIG]
    return f"--merge-adapter {shlex.quote(weights[-1])}" if weights and ADAPTER_CONFIG in names else None


def adapter_passed_over(contents: Contents) -> list[str]:
    """A warning if transformers would load another model from the folder than its own weights make."""
    if not (option := adapter_beside(contents)):
        return []
    return [
        f"{contents.root} has an adapter beside the model, which transformers would apply, and which is left out. "
        f"That is right if it is merged already. If not, give {option}"
    ]


def _reason(name: str, contents: Contents) -> str:
    if matches(name, ("adapter_model.*", ADAPTER_CONFIG)):
        return _COPY if contents.model.is_adapter else _ADAPTER
    if matches(name, _OPTIMIZER):
        return OPTIMIZER
    if matches(name, _TRAINER):
        return TRAINERS
    if matches(name, _COPIES) or (name in (DEFAULT_ADAPTER, ADAPTER_SHARDS) and contents.model.is_adapter):
        return _COPY
    if name == PARAMS and not contents.model.config:
        return "it has settings that no known config expresses, so the tensors keep their names"
    if isinstance(taken := contents.side_files.get(name), str):
        return f"the one in {storage.parent(taken)} is taken"
    return "the tokenizer comes from another folder" if is_tokenizer(name) else _UNKNOWN
