"""The wrapper for `NeuronModel` and `NeuronModelForCausalLM`, which choose a class by the config."""

from collections.abc import Callable
from typing import Any

from neuronpar.compat.optimum_neuron.loader import shards


def from_pretrained(
    original: Callable[..., Any],
    cls: Any,
    /,
    pretrained_model_name_or_path: Any,
    trn_config: Any,
    *model_args: Any,
    **kwargs: Any,
) -> Any:
    with shards.presented(pretrained_model_name_or_path, kwargs) as (path, options):
        return original(cls, path, trn_config, *model_args, **options)
