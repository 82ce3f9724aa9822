"""The slice logic of optimum-neuron's `transformations_utils`."""

from neuronpar.compat.target import Subject, Target

_DIRECTIONS = (
    "_adapt_state_dict",
    "_lora_adapt_state_dict",
    "_to_original_weights",
    "_lora_to_original_weights",
)
_HEAD_HELPERS = (
    "compute_query_indices_for_rank",
    "create_kv_proj_local_weight_from_regular_weight",
    "create_query_or_output_projection_local_weight_from_regular_weight",
    "create_gqa_query_or_output_projection_weight_from_full_weight",
)
_NAMES = (
    "create_local_weight_with_padding",
    "create_local_fused_weight",
    "to_original_weights",
    *(f"FusedLinearsSpec.{name}" for name in _DIRECTIONS),
    *(f"GQAQKVColumnParallelLinearSpec.{name}" for name in _DIRECTIONS + _HEAD_HELPERS),
)

# These are the same from 0.2.2 to 0.4.5.
SLICING: Subject = (
    (
        Target(
            "optimum.neuron.models.training.transformations_utils", "optimum_neuron.slicing.upstream", _NAMES
        ),
    ),
)
