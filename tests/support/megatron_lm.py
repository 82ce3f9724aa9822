"""The newest Megatron-LM on a CPU: its own parser, checks, model builder, loader and saver.

Its wheel declares Python 3.12, for `typing.override` alone, and imports Triton for kernels that never run here.
Import this only in the ranks' processes.
"""

import sys
import typing
from functools import partial
from types import SimpleNamespace
from unittest import mock

import typing_extensions

typing.override = typing_extensions.override
for kernels in (
    "transformer.moe.ops.paged_stash",
    "ssm.ops.common.causal_conv1d_varlen",
    "ssm.ops.mamba2.batch_invariant_decode",
):
    sys.modules[f"megatron.core.{kernels}"] = mock.MagicMock()

import torch  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.common.embeddings import rotary_pos_embedding  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer import multi_latent_attention  # noqa: E402
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP  # noqa: E402
from megatron.training import argument_utils, arguments, checkpointing, global_vars  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402

from tests.support import megatron_cpu, megatron_te  # noqa: E402

# What every run needs, whatever its model, and what a CPU needs.
RUN = (
    "--micro-batch-size 1 --seq-length 12 --train-iters 1 --lr 0.1 --save-interval 1 --no-save-optim --no-save-rng "
    "--use-cpu-initialization --no-initialization --distributed-backend gloo --no-one-logger "
    "--no-gradient-accumulation-fusion --no-masked-softmax-fusion --moe-token-dispatcher-type allgather"
)
STAND_INS = "--no-persist-layer-norm --no-rope-fusion"  # Transformer Engine's kernels


class Backend(megatron_te.Backend):
    def __init__(self, **options):
        super().__init__()

    def layer_norm(self, **options):
        return megatron_te.WrappedTorchNorm

    def grouped_mlp_modules(self, grouped):
        if not grouped:
            return megatron_te.LocalSpecProvider.grouped_mlp_modules(self, grouped)
        linears = GroupedMLPSubmodules(megatron_te.GroupedColumnLinear, megatron_te.GroupedRowLinear)
        return partial(TEGroupedMLP, submodules=linears)


class _Torch:
    """torch, for a module that names its device itself."""

    def device(self, *args):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def start(flags, run=RUN):
    """Does what the training script does with its command line, up to a model that is full of NaN."""
    megatron_cpu.patch_cuda()
    torch.cuda.get_device_capability = lambda device=None: (10, 0)
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(major=10)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_rng_state = torch.get_rng_state
    rotary_pos_embedding.torch = _Torch()
    provider = SimpleNamespace(TESpecProvider=Backend)
    sys.modules["megatron.core.extensions.transformer_engine_spec_provider"] = provider
    multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    multi_latent_attention.TELinear = megatron_te.DuplicatedLinear

    global_vars.unset_global_variables()
    others = run if "local" in flags else f"{run} {STAND_INS}"
    with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *flags, *others.split()]):
        args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args)
    global_vars.unset_global_variables()
    global_vars.set_global_variables(args, config)
    megatron_cpu.initialize(args)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModelBuilder(config.model).build_model(groups)
    for tensor in megatron_cpu.weights(model).values():
        tensor.fill_(torch.nan)
    return args, model.eval()


def load(model):
    checkpointing.load_checkpoint([model], None, None)
    assert not any(tensor.isnan().any() for tensor in megatron_cpu.weights(model).values())


def resume(flags, iterations):
    """With its own optimizer, scheduler and loader. Returns the rate, the samples seen and the iteration."""
    from megatron.core import optimizer
    from megatron.core.distributed import DistributedDataParallel
    from megatron.training import training

    from tests.support import megatron_training

    megatron_training.patch()
    run = RUN.replace("--train-iters 1 --lr 0.1", f"--train-iters {iterations}").replace(
        "--no-save-optim", ""
    )
    _, model = start(flags, run)
    config = global_vars.get_run_config()
    wrapped = [DistributedDataParallel(model.config, config.ddp, model)]
    adam = optimizer.get_megatron_optimizer(config.optimizer, wrapped, use_gloo_process_groups=False)
    scheduler = training.get_optimizer_param_scheduler(adam)
    iteration, _ = checkpointing.load_checkpoint(wrapped, adam, scheduler, restore_training_state=True)
    checkpointing.save_checkpoint(iteration, wrapped, adam, scheduler, 0)
    return adam.param_groups[0]["lr"], scheduler.num_steps, iteration


def save(model, iteration):
    global_vars.get_train_state().iteration = iteration
    checkpointing.save_checkpoint(iteration, [model], None, None, 0)
    torch.distributed.barrier(parallel_state.get_model_parallel_group())
