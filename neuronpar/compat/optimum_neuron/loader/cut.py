"""What a live model's tensors hold of Hugging Face's, according to its own specs and attributes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from neuronpar.compat.optimum_neuron.loader.stack import nxd, training
from neuronpar.errors import CheckpointError
from neuronpar.layouts.neuron import metadata
from neuronpar.layouts.neuron.specs import readings
from neuronpar.live.tensor import Part
from neuronpar.plan import Shape

FUSED_SPEC = "FusedLinearsSpec"


class StageMap(NamedTuple):
    parts: list[Part]  # this stage's tensors, one for each set of tied names
    shapes: dict[str, Shape]  # the whole tensors of every stage
    tied: dict[str, list[str]]  # the other names of a whole tensor

    @property
    def needed(self) -> set[str]:
        return {piece.name for part in self.parts for piece in part.pieces}


def require_plain(model: Any) -> None:
    """Raises CheckpointError for a model that brings code of its own to loading."""
    upstream = training("transformations_utils")
    stock = (getattr(upstream, FUSED_SPEC), getattr(upstream, metadata.GROUPED_SPEC))
    for name, specs in _specs(model):
        if type(specs) is not upstream.ModelWeightTransformationSpecs:
            raise CheckpointError(f"{name} keeps its specs in a {type(specs).__name__}")
        for spec in specs:
            if type(spec) not in stock or spec.peft_type is not None:
                raise CheckpointError(f"{name} has a spec of its own, {type(spec).__name__}")
    plain = torch.nn.Module
    for name, module in model.named_modules():
        if (
            module._load_state_dict_pre_hooks
            or module._state_dict_hooks
            or type(module)._load_from_state_dict is not plain._load_from_state_dict
            or type(module).set_extra_state is not plain.set_extra_state
        ):
            raise CheckpointError(f"{name or 'the model'} loads its state in its own way")


def cut_of(
    model: Any,
    kinds: Sequence[str] = (FUSED_SPEC, metadata.GROUPED_SPEC),
    copies: Mapping[str, str] | None = None,
) -> StageMap:
    """Follows the specs of those `kinds`. `copies` names tensors that will be copied from others later."""
    state = nxd("parallel_layers.parallel_state")
    tp, rank = state.get_tensor_model_parallel_size(), state.get_tensor_model_parallel_rank()
    tensors = model.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
    stage = _stage(model, tensors, kinds)
    groups = defaultdict(list)
    for name in tensors:
        groups[id(tensors[(copies or {}).get(name, name)])].append(name)
    cut = StageMap([], {}, {})
    for name, *others in groups.values():
        (pieces,) = readings(name, tuple(tensors[name].shape), stage, tp, rank, cut.shapes)
        cut.tied[name] = others
        if not model.parameters_for_current_stage.isdisjoint([name, *others]):
            cut.parts.append(Part(name, tensors[name], pieces))
    return cut


def _specs(model: Any) -> Iterator[tuple[str, Any]]:
    custom = training("transformations_utils").CustomModule
    return ((name, module.specs) for name, module in model.named_modules() if isinstance(module, custom))


def _stage(model: Any, tensors: Mapping[str, Any], kinds: Sequence[str]) -> metadata.Stage:
    """As upstream's metadata has it, but for every stage, and with buffers and tied names."""
    attributes = training("transformations_utils").get_tensor_model_parallel_attributes
    parameters = {name: {"tensor_model_parallel": False, **attributes(t)} for name, t in tensors.items()}
    modules = [specs.to_metadata() for _, specs in _specs(model)]
    stage = metadata.parse({"parameters": parameters, metadata.SPECS: modules})
    followed = {name: [spec for spec in specs if spec[0] in kinds] for name, specs in stage.specs.items()}
    return stage._replace(specs=followed)
