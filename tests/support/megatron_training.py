"""megatron-core's own optimizers, scheduler and checkpoints on a CPU. Import this only in the ranks' processes."""

import functools
import multiprocessing
from argparse import Namespace

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import distrib_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

import neuronpar as npar
from tests.support import megatron_cpu

BATCH = 12


class FusedAdam(torch.optim.Optimizer):
    """As Transformer Engine's, it counts in its groups. Each operation rounds once, however a tensor is cut."""

    def __init__(self, params, lr, betas, eps, weight_decay, **others):
        settings = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": True,
        }
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["exp_avg"].mul_(first).add_(weight.grad * (1 - first))
                state["exp_avg_sq"].mul_(second).add_(weight.grad * weight.grad * (1 - second))
                scale = (state["exp_avg_sq"] * (1 / (1 - second**step))).sqrt() + group["eps"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(state["exp_avg"] / scale * (group["lr"] / (1 - first**step)))


@functools.cache
def patch():
    megatron_cpu.patch_cuda()
    optimizers.Adam = distrib_optimizer.Adam = FusedAdam
    optimizers.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_TE_OPTIMIZER = True
    own_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *args, **kwargs: (
        own_type(self, *args, **kwargs) if args or kwargs else own_type(self).replace("torch.", "torch.cuda.")
    )


@functools.cache
def fork_the_queue():
    """0.16's own would be spawned, and import torch again."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


class Run:
    """One rank of a run in `layout`. It saves in `form`, or with "plain" has no distributed optimizer."""

    def __init__(self, model, layout, form, bucket=None):
        patch()
        fork_the_queue()
        self.hf, self.layout, self.form = model, layout, form
        self.args = args = megatron_cpu.arguments(
            model, layout.tp, layout.pp, layout.ep, layout.etp, layout.spec, layout.grouped,
            params_dtype=torch.bfloat16, bf16=True, padded_vocab_size=layout.padded_vocab_size,
            overlap_grad_reduce=bool(bucket), ddp_bucket_size=bucket, global_batch_size=BATCH,
        )  # fmt: skip
        megatron_cpu.initialize(args, gloo_groups=True)
        self.rank = npar.Rank(
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_expert_model_parallel_rank(),
            parallel_state.get_expert_tensor_parallel_rank() if args.num_experts else None,
        )
        self.model, self.iteration = megatron_cpu.build_model(args), 0
        npar.load_into(self.model, model, layout, self.rank)
        distributed = form != "plain"
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed,
            overlap_grad_reduce=bool(bucket),
            bucket_size=bucket,
        )
        wrapped = DistributedDataParallel(self.model.config, settings, self.model)
        config = optimizers.AdamOptimizerConfig(
            lr=0.01, min_lr=0.001, weight_decay=0.1, adam_beta2=0.95, clip_grad=0.0, bf16=True,
            params_dtype=torch.bfloat16, use_distributed_optimizer=distributed,
        )  # fmt: skip
        self.optimizer = optimizers.get_megatron_optimizer(config, [wrapped])
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, 0.01, 0.001, 0, 10 * BATCH, "cosine", 0.1, 0.1, 10 * BATCH, "constant",
            use_checkpoint_opt_param_scheduler=False, override_opt_param_scheduler=True,
        )  # fmt: skip

    def step(self, gradients):
        """`gradients` is the folder of a checkpoint."""
        own = {name: parameter.main_grad for name, parameter in self.model.named_parameters()}
        npar.load_into(own, gradients, self.layout, self.rank, ignore=["*expert_bias"])
        self.optimizer.step()
        self.scheduler.step(BATCH)
        self.iteration += 1

    def _sharded(self, metadata, loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {**metadata, "dp_cp_group": group}
        state = {"model": self.model.sharded_state_dict(metadata=metadata)}
        return state | {
            "optimizer": self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        }

    def save(self, root, with_args=True):
        folder = root / f"iter_{self.iteration:07}"
        folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        common = {"iteration": self.iteration, "opt_param_scheduler": self.scheduler.state_dict()}
        if with_args:
            common["args"] = Namespace(**vars(self.args), consumed_train_samples=self.iteration * BATCH)
        if self.layout.format == "torch":
            self._save_legacy(folder, common)
        else:
            metadata = {"chained_optim_avoid_prefix": True, "singleton_local_shards": False}
            metadata |= {} if self.form == "plain" else {"distrib_optim_sharding_type": self.form}
            dist_checkpointing.save(
                self._sharded(metadata, False) | common, str(folder), content_metadata=metadata
            )
        if dist.get_rank() == 0:
            (root / "latest_checkpointed_iteration.txt").write_text(str(self.iteration))
        dist.barrier()

    def _save_legacy(self, folder, common):
        sizes = ((self.rank.pp, self.layout.pp), (self.rank.ep, self.layout.ep))
        own = folder / "_".join([f"mp_rank_{self.rank.tp:02}", *(f"{i:03}" for i, size in sizes if size > 1)])
        own.mkdir(exist_ok=True)
        if self.form != "plain":
            self.optimizer.save_parameter_state(str(own / "distrib_optim.pt"))
        if parallel_state.get_expert_data_parallel_rank() == 0:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(common | state, own / "model_optim_rng.pt")

    def load(self, root):
        folder = str(root / f"iter_{int((root / 'latest_checkpointed_iteration.txt').read_text()):07}")
        state = dist_checkpointing.load(
            self._sharded(dist_checkpointing.load_content_metadata(folder), True), folder
        )
        self.model.load_state_dict(state["model"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["opt_param_scheduler"])
        self.iteration = state["iteration"]
