"""optimum-neuron's description of a pipeline stage: writing today's form and reading every form."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.neuron import folder
from neuronpar.layouts.neuron.cut import NeuronCutter
from neuronpar.models import Role
from neuronpar.plan import Tensor

SPECS = "model_weight_transformation_specs"
GROUPED_SPEC = "GQAQKVColumnParallelLinearSpec"

_ADAPTER_NAME = re.compile(r"(?:(\.lora_\w+)|\.modules_to_save)\.[^.]+")


class Stage(NamedTuple):
    """What a stage's metadata settles."""

    owned: Sequence[str] | None  # in order; None where the rank files hold nothing of other stages
    tp: int | None
    heads: tuple[int, int] | None  # query heads and KV heads, given only if KV heads are copied
    axes: dict[str, int]  # of the tensors that are cut
    strides: dict[str, int]  # likewise: how many blocks a rank has, each a turn of all ranks from the last
    specs: dict[str, list[tuple[str, dict[str, Any]]]]  # by module


def read(tag: str, stage: int) -> Stage:
    path = storage.join(tag, folder.metadata_name(stage))
    path += ".json" if storage.exists(path + ".json") else ".pt"
    metadata = jsonfile.read(path) if path.endswith(".json") else torchzip.read(path)
    try:
        return parse(metadata)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not optimum-neuron's metadata: {error!r}") from error


def parse(metadata: Any) -> Stage:
    if "sharded_metadata" in metadata:
        listed = metadata["sharded_metadata"].items()
        axes = {_as_saved(name): int(p["partition_dim"]) for name, p in listed if p["kind"] == "sharded"}
        return Stage(None, None, _heads(metadata.get("gqa_qkv_metadata") or {}), axes, {}, {})
    parameters = {_as_saved(name): fields for name, fields in metadata["parameters"].items()}
    parallel = {name: fields for name, fields in parameters.items() if fields["tensor_model_parallel"]}
    specs = {m["module_fully_qualified_name"]: [(k, dict(f)) for k, f in m["specs"]] for m in metadata[SPECS]}
    grouped = (fields for module in specs.values() for kind, fields in module if kind == GROUPED_SPEC)
    return Stage(
        owned=list(parameters),
        tp=max((int(fields["num_partitions"]) for fields in parallel.values()), default=None),
        heads=next(map(_heads, grouped), None),
        axes={name: int(fields["partition_dim"]) for name, fields in parallel.items()},
        strides={name: int(fields.get("partition_stride", 1)) for name, fields in parallel.items()},
        specs=specs,
    )


def _as_saved(name: str) -> str:
    """PEFT's parameters have the adapter's name in theirs, and lose it when they are saved."""
    return _ADAPTER_NAME.sub(r"\1", name)


def _heads(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    heads, kv_heads = fields.get("num_attention_heads"), fields.get("num_key_value_heads")
    return (int(heads), int(kv_heads)) if heads and kv_heads else None


def describe(cutter: NeuronCutter, tensors: Sequence[Tensor], layers: Sequence[int]) -> dict[str, Any]:
    """The JSON of the stage that has `layers`, given the tensors of one of its ranks."""
    model = cutter.model
    parameters = {}
    for tensor in tensors:
        is_tied_head = tensor.pieces[0].name == model.embedding.name and "embed" not in tensor.name
        if not is_tied_head:
            parameters[tensor.name] = _partition(cutter, tensor)
    modules = []
    for layer in range(model.layers):
        for module, specs in (("self_attn", _attention_specs), ("mlp", _mlp_specs)):
            name = cutter.prefix(layer) + module
            modules.append(
                {
                    "module_fully_qualified_name": name,
                    "specs": specs(cutter, layer) if layer in layers else [],
                }
            )
    return {"parameters": parameters, SPECS: modules}


def _partition(cutter: NeuronCutter, tensor: Tensor) -> dict[str, Any]:
    first = tensor.pieces[0]
    param = cutter.model.params[first.name]
    whole = cutter.whole_vocabulary and param.role in (Role.EMBEDDING, Role.HEAD)
    # Upstream lists the fused grouped-query weight as not parallel, and relies on its spec.
    if param.axis is None or whole or tensor.name.endswith("_qkv"):
        return {"tensor_model_parallel": False}
    return {
        "tensor_model_parallel": True,
        "partition_dim": first.axes[param.axis],
        "partition_stride": len({cutter.model.params[piece.name].role for piece in tensor.pieces})
        * len(param.form.sections),
        "num_partitions": cutter.layout.tp,
    }


def _attention_specs(cutter: NeuronCutter, layer: int) -> list[Any]:
    model, tp = cutter.model, cutter.layout.tp
    if not cutter.grouped:
        return _fused_specs(cutter, layer, "qkv_proj", (Role.Q, Role.K, Role.V)) if cutter.fused_qkv else []
    fields = {
        "gqa_qkv_projection_name": "qkv_proj",
        "query_projection_name": "q_proj",
        "key_projection_name": "k_proj",
        "value_projection_name": "v_proj",
        "output_projection_name": "o_proj",
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "kv_size_multiplier": cutter.multiplier,
        "q_output_size_per_partition": model.heads * model.head_dim // tp,
        "kv_output_size_per_partition": model.kv_heads * cutter.multiplier * model.head_dim // tp,
        "fuse_qkv": cutter.fused_qkv,
        "bias": model.find(Role.Q, layer, bias=True) is not None,
        "tp_size": tp,
        "peft_type": None,
    }
    return [[GROUPED_SPEC, fields]]


def _mlp_specs(cutter: NeuronCutter, layer: int) -> list[Any]:
    return (
        _fused_specs(cutter, layer, "gate_up_proj", (Role.GATE, Role.UP))
        if cutter.layout.fuse_gate_up
        else []
    )


def _fused_specs(cutter: NeuronCutter, layer: int, name: str, roles: Sequence[Role]) -> list[Any]:
    params = [param for role in roles if (param := cutter.model.find(role, layer))]
    fields = {
        "fused_linear_name": name,
        "linear_names": [f"{param.role.name.lower()}_proj" for param in params],
        "bias": any(cutter.model.find(role, layer, bias=True) for role in roles),
        "fuse_axis": 0,
        "original_dims": [param.shape[0] for param in params],
        "tp_size": cutter.layout.tp,
        "peft_type": None,
    }
    return [["FusedLinearsSpec", fields]] if params else []
