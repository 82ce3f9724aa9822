"""vLLM's own model classes and loaders on a CPU, over gloo, with none of its compiled code."""

# ruff: noqa: E402
import copy
import gc
import os
from unittest import mock

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
os.environ.update(ENVIRONMENT)

import torch
import torch.distributed as dist
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import inplace
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import deepseek_v2, registry, transformers  # noqa: F401
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype

from neuronpar import Rank

# The first demands Triton, for the forward pass. The second starts a Python for each class that is looked at.
mock.patch.object(CpuPlatform, "check_and_update_config").start()
mock.patch.object(registry, "_run_in_subprocess", lambda function: function()).start()
mock.patch.object(torch.accelerator, "empty_cache").start()  # which raises where there is none
# Ranks are forked after this import, so what is done here is done once.
get_checkpoint_conversion_mapping("llama")
gc.freeze()


class Engine:
    """What a worker does before it has weights, in a process group with a rank for each worker."""

    def __init__(self, layout, **parallel):
        tp, pp, dp = layout.tp, layout.pp, layout.width // layout.tp
        if layout.layer_partition:
            os.environ["VLLM_PP_LAYER_PARTITION"] = layout.layer_partition
        self.parallel = lambda: ParallelConfig(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            data_parallel_size=dp,
            enable_expert_parallel=layout.ep > 1,
            distributed_executor_backend="external_launcher" if dp > 1 else "mp",
            **parallel,
        )
        with set_current_vllm_config(VllmConfig(parallel_config=self.parallel())):
            distributed.init_distributed_environment(dist.get_world_size(), dist.get_rank(), backend="gloo")
            distributed.initialize_model_parallel(tp, pp)
        own = distributed.get_tp_group().rank_in_group
        among_experts = distributed.get_dp_group().rank_in_group * tp + own
        self.rank = Rank(
            tp=own,
            pp=distributed.get_pp_group().rank_in_group,
            ep=among_experts if layout.ep > 1 else 0,
            etp=among_experts if layout.etp else None,
        )

    def build(self, folder, **options):
        """The model of a folder's config, with no weights yet."""
        settings = ModelConfig(
            str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="bfloat16",
            max_model_len=32,
            **options,
        )
        parallel = self.parallel()
        parallel.enable_expert_parallel &= settings.is_moe
        self.config = VllmConfig(model_config=settings, parallel_config=parallel)
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            return blank(get_model_loader(LoadConfig()).create_model(self.config, settings))

    def load(self, model, folder, load_format="auto"):
        """Into the last model that was built, with no processing for kernels afterwards."""
        settings = copy.copy(self.config.model_config)
        settings.model = str(folder)
        with set_current_vllm_config(self.config):
            get_model_loader(LoadConfig(load_format=load_format)).load_weights(model, settings)
        return model

    def start(self, model):
        """Prepares the last model that was built for its kernels. Returns a worker's `reload_weights`."""

        def reload_weights(weights):
            with set_current_vllm_config(self.config):
                inplace.reload_weights(self.config, model, weights, None, True)

        with set_current_vllm_config(self.config):
            process_weights_after_loading(model, self.config.model_config, torch.device("cpu"))
        return reload_weights


def blank(model):
    """So that whatever is not written shows."""
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    return model


save = ShardedStateLoader.save_model
