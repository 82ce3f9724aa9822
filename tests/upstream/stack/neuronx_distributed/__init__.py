from standins import declare

from . import pipeline  # noqa: F401
from .modules import qkv_linear  # noqa: F401

declare(
    __name__,
    {
        "kernels.flash_attn": "nki_flash_attn_func",
        "optimizer": "NeuronZero1Optimizer",
        "parallel_layers.grads": "bucket_allreduce_gradients clip_grad_norm",
        "parallel_layers.mappings": "gather_from_sequence_parallel_region "
        "reduce_from_tensor_model_parallel_region scatter_to_sequence_parallel_region",
        "pipeline.model": "",
        "pipeline.partition": "analyze_shared_weights_across_stages",
        "pipeline.trace": "HFTracerWrapper NxDTracer trace_model",
        "trainer": "save_checkpoint",
        "utils.activation_checkpoint": "apply_activation_checkpointing",
        "utils.model_utils": "LogicalNCConfig get_platform_lnc move_model_to_device",
    },
)
