"""What a checkpoint really is, when its tensors are not those that its config calls for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from neuronpar.errors import CheckpointError, LayoutError, listing, plain
from neuronpar.models import Model, families, quantization
from neuronpar.models.config import amended, text_part
from neuronpar.plan.chunked import Stored


def refuse_what_is_known(views: Mapping[str, Stored]) -> None:
    """Raises if the names or shapes show something that no config would mend."""
    refuse_unsharded_save(views)
    refuse_by_names(views)


def refuse_by_names(names: Collection[str]) -> None:
    quantization.refuse_packed(names)
    if "layers.0.attention.wq.weight" in names:
        raise CheckpointError(
            "the tensors have Meta's and Mistral's own names, such as layers.0.attention.wq.weight. Those are mapped "
            "only in consolidated files whose params.json describes a plain llama, mistral or mixtral model. Use the "
            "model's Hugging Face weights, or give no config to keep the names"
        )
    if lora := [name for name in names if ".lora_" in name]:
        raise CheckpointError(
            f"the checkpoint holds LoRA factors that were not merged, such as {plain(lora[0])}. If NxD Training saved "
            "it, save it again with save_lora_base and merge_lora in its lora_config. Otherwise save the adapter with "
            "PEFT's save_pretrained, and fold it into its base with --merge-adapter"
        )


def refuse_unsharded_save(views: Mapping[str, Stored]) -> None:
    """One rank's own tensors, saved as if they were the model's."""
    weights = {name: view.shape for name, view in views.items() if name.endswith(".weight")}
    if 2 * len(empty := [name for name, shape in weights.items() if shape == (0,)]) >= len(weights) > 0:
        raise CheckpointError(
            f"{listing(empty, 3)} have no elements: the model was saved from one rank of DeepSpeed ZeRO-3 or FSDP, "
            "without gathering its weights. They are only in the trainer's sharded checkpoint, if it wrote one, "
            "which `neuronpar consolidate` reads"
        )
    if flat := [name for name in views if name.endswith(("_flat_param", "flat_param_0"))]:
        raise CheckpointError(
            f"{listing(flat, 3)} is one rank's flat part of an FSDP unit, with no names or shapes. Save the model "
            "again with FULL_STATE_DICT or SHARDED_STATE_DICT"
        )


def config_that_fits(model: Model, stored: Collection[str]) -> str | None:
    """A change to the config under which a model has tensors of these names too."""
    endings = {_within_layer(name) for name in stored}
    for change, config in _neighbours(model):
        with suppress(CheckpointError, LayoutError):
            other = Model(
                amended(config, **{model.settings.spelling("num_hidden_layers"): min(model.layers, 8)})
            )
            names = {_within_layer(group.name) for group in other.groups()}
            if endings <= names and {_within_layer(group.name) for group in model.groups()} <= names:
                return change
    return None


def _neighbours(model: Model) -> Iterator[tuple[str, Mapping[str, object]]]:
    config = text_part(model.config)
    switches = {key for row in model.family.rows for key in (row.bias, row.when) if isinstance(key, str)}
    for key in sorted(switches):
        if not model.settings[key]:
            yield f"{key}=true", {**config, "model_type": model.model_type, key: True}
    for name in families():
        yield f"model_type={name}", {**config, "model_type": name, "architectures": None}


def _within_layer(name: str) -> str:
    return ".".join("N" if part.isdigit() else part for part in name.split(".")).rpartition("layers.N.")[2]
