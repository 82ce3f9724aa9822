"""optimum-neuron's training arguments, on transformers 4 and 5."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from math import gcd
from typing import TYPE_CHECKING, Any

from transformers import Seq2SeqTrainingArguments, TrainingArguments, training_args
from transformers.trainer_utils import get_last_checkpoint

from neuronpar.arithmetic import choices, divisors
from neuronpar.compat.config import TrainingNeuronConfig
from neuronpar.compat.optimum_neuron import environment, runtime
from neuronpar.compat.state import NeuronAcceleratorState, NeuronPartialState

if TYPE_CHECKING:
    _Base = TrainingArguments  # whose fields and methods the mixin uses
else:
    _Base = object

logger = logging.getLogger(__name__)


def _option(default: Any, text: str, *, later: bool = False, **parser_options: Any) -> Any:
    """A command-line option. Those of later releases are keyword-only, to keep the positional order."""
    return field(default=default, kw_only=later, metadata={"help": text, **parser_options})


@contextmanager
def _transformers_sees(**replacements: Any) -> Iterator[None]:
    """Replaces globals of `transformers.training_args`, those that its release has, for a while."""
    names = vars(training_args)
    originals = {name: names[name] for name in replacements if name in names}
    names.update({name: replacements[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)


@dataclass
class NeuronTrainingArgumentsMixin(_Base):  # type: ignore[misc,valid-type]
    """Goes ahead of `TrainingArguments`, or of a subclass of it, among a dataclass's bases."""

    skip_cache_push: bool = _option(False, "Keep compiled graphs out of the Hub's cache.")
    half_precision_backend: str = _option(
        "xla", "What casts to bf16: the compiler (xla) or torch.autocast (amp).", choices=["xla", "amp"]
    )
    zero_1: bool = _option(False, "Share the optimizer's state out over the data-parallel ranks.")
    tensor_parallel_size: int = _option(1, "Ranks that each layer is cut over.")
    disable_embedding_parallelization: bool = _option(False, "Keep the whole embedding on every rank.")
    disable_sequence_parallel: bool = _option(False, "Keep whole sequences on every tensor-parallel rank.")
    neuron_cc_optlevel: int | None = _option(None, "The compiler's -O level.", choices=[1, 2, 3])
    pipeline_parallel_size: int = _option(1, "Stages that the layers are dealt over.")
    pipeline_parallel_num_microbatches: int = _option(-1, "Parts of a batch; -1 is one for each example.")
    kv_size_multiplier: int | None = _option(None, "Copies of each KV head. Default: the fewest that work.")
    num_local_ranks_per_step: int = _option(8, "Ranks of one host that load or save at the same time.")
    use_xser: bool = _option(True, "Save shards in torch-xla's format, a file for each tensor.")
    async_save: bool = _option(False, "Save in the background, at a cost in host memory.")
    fuse_qkv: bool = _option(False, "Hold the Q, K and V projections in one weight.")
    recompute_causal_mask: bool = _option(True, "Build the causal mask in each layer, ignoring a custom one.")
    # transformers 5 dropped it, and scripts still pass it.
    overwrite_output_dir: bool = _option(False, "Allow an output folder that is not empty.")

    use_autocast: bool = _option(False, "The same as --half_precision_backend amp.", later=True)
    stochastic_rounding_enabled: bool = _option(True, "Round to bf16 stochastically.", later=True)
    optimizer_use_master_weights: bool = _option(True, "With zero_1, update fp32 copies.", later=True)
    optimizer_use_fp32_grad_acc: bool = _option(True, "With zero_1, sum gradients in fp32.", later=True)
    optimizer_save_master_weights_in_ckpt: bool = _option(False, "Save the fp32 copies too.", later=True)
    enable_throughput_metrics: bool = _option(True, "Log tokens per second.", later=True)
    enable_mfu_metrics: bool = _option(True, "Log the share of peak FLOPs in use.", later=True)
    enable_efficiency_metrics: bool = _option(True, "Log where a step's time goes.", later=True)
    metrics_window_size: int = _option(50, "Steps that metrics are averaged over.", later=True)
    dataloader_prefetch_size: int | None = _option(None, "Batches sent to the device early.", later=True)

    def __post_init__(self) -> None:
        self._refuse_unsupported()
        if self.use_autocast:
            self.half_precision_backend = "amp"
        self.use_autocast = self.half_precision_backend == "amp"
        if self.pipeline_parallel_size > 1:
            self._fold_accumulation_into_microbatches()
        self._set_environment()  # first, since the config may start the process group
        self.trn_config = self._make_config()
        self._world_size_should_behave_as_dp_size = False
        # transformers allows bf16 only on hardware that it knows.
        with _transformers_sees(
            get_xla_device_type=lambda _: "GPU", is_torch_bf16_gpu_available=lambda: True
        ):
            super().__post_init__()

    def _refuse_unsupported(self) -> None:
        """The types of these exceptions are upstream's."""
        if self.fsdp:
            raise RuntimeError(f"fsdp={self.fsdp!r} does not run on Neuron cores; use zero_1=True instead")
        if self.fp16:
            raise ValueError("fp16=True does not run on Neuron cores; use bf16=True instead")
        if self.neuron_cc_optlevel not in (None, 1, 2, 3):
            raise AssertionError(f"neuron_cc_optlevel can be 1, 2 or 3, not {self.neuron_cc_optlevel}")

    def _fold_accumulation_into_microbatches(self) -> None:
        """A pipeline accumulates over its microbatches, so the steps become one larger batch."""
        steps: int = self.gradient_accumulation_steps  # type: ignore[has-type]
        if steps > 1:
            logger.info("the pipeline takes %d gradient accumulation steps as one batch", steps)
            self.per_device_train_batch_size *= steps
            self.per_device_eval_batch_size *= steps
            self.gradient_accumulation_steps = 1
        train, evaluation = self.per_device_train_batch_size, self.per_device_eval_batch_size
        asked = self.pipeline_parallel_num_microbatches
        self.pipeline_parallel_num_microbatches = count = train if asked == -1 else asked
        if count < 1 or train % count or evaluation % count:
            raise ValueError(
                f"{count} microbatches do not divide the per-device batches of {train} for training and "
                f"{evaluation} for evaluation (gradient accumulation included); "
                f"pipeline_parallel_num_microbatches can be {choices(divisors(gcd(train, evaluation)))}"
            )

    def _set_environment(self) -> None:
        if self.neuron_cc_flags_model_type is not None:
            os.environ[environment.MODEL_TYPE] = self.neuron_cc_flags_model_type
        os.environ[environment.USE_AMP] = "true" if self.bf16 and self.use_autocast else "false"
        if self.stochastic_rounding_enabled:
            os.environ.pop(environment.NO_STOCHASTIC_ROUNDING, None)
        else:
            os.environ[environment.NO_STOCHASTIC_ROUNDING] = "true"
        if self.neuron_cc_optlevel is not None:
            environment.set_optimization_level(self.neuron_cc_optlevel)
        backend = runtime.current()
        backend.prepare()
        backend.start(timedelta(seconds=self.ddp_timeout))

    def _make_config(self) -> TrainingNeuronConfig:
        checkpoint = self.resume_from_checkpoint
        if checkpoint is None and self.output_dir is not None and os.path.isdir(self.output_dir):
            checkpoint = get_last_checkpoint(self.output_dir)
        recompute = getattr(self, "activation_checkpointing", None)  # its name in newer transformers
        return TrainingNeuronConfig(
            tensor_parallel_size=self.tensor_parallel_size,
            parallelize_embeddings=not self.disable_embedding_parallelization,
            sequence_parallel_enabled=not self.disable_sequence_parallel,
            kv_size_multiplier=self.kv_size_multiplier,
            pipeline_parallel_size=self.pipeline_parallel_size,
            pipeline_parallel_num_microbatches=self.pipeline_parallel_num_microbatches,
            pipeline_parallel_use_zero1_optimizer=self.zero_1,
            gradient_checkpointing=bool(self.gradient_checkpointing if recompute is None else recompute),
            checkpoint_dir=checkpoint,
            num_local_ranks_per_step=self.num_local_ranks_per_step,
            use_xser=self.use_xser,
            async_save=self.async_save,
            fuse_qkv=self.fuse_qkv,
            recompute_causal_mask=self.recompute_causal_mask,
        )

    @cached_property
    def _setup_devices(self) -> Any:
        with _transformers_sees(PartialState=NeuronPartialState, AcceleratorState=NeuronAcceleratorState):
            return super()._setup_devices

    @property
    def neuron_cc_flags_model_type(self) -> str | None:
        """The compiler's `--model-type`. A subclass may return None to set none."""
        return "transformer"

    @property
    def place_model_on_device(self) -> bool:
        # transformers 5 says None where 4 says True.
        return not self.trn_config.should_parallelize and super().place_model_on_device is not False

    @property
    def dp_size(self) -> int:
        """The number of copies of the model."""
        config = self.trn_config
        return runtime.data_parallel_size(
            super().world_size, config.tensor_parallel_size, config.pipeline_parallel_size
        )

    @property
    def world_size(self) -> int:
        return self.dp_size if self.world_size_should_behave_as_dp_size else int(super().world_size)

    @property
    def world_size_should_behave_as_dp_size(self) -> bool:
        return self._world_size_should_behave_as_dp_size

    @world_size_should_behave_as_dp_size.setter
    def world_size_should_behave_as_dp_size(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise ValueError(f"world_size_should_behave_as_dp_size can be True or False, not {value!r}")
        self._world_size_should_behave_as_dp_size = value

    @contextmanager
    def world_size_as_dp_size(self) -> Iterator[None]:
        """Makes `world_size` count copies of the model, as transformers' evaluation loop assumes."""
        before = self.world_size_should_behave_as_dp_size
        self.world_size_should_behave_as_dp_size = True
        try:
            yield
        finally:
            self.world_size_should_behave_as_dp_size = before


@dataclass
class NeuronTrainingArguments(NeuronTrainingArgumentsMixin, TrainingArguments):  # type: ignore[misc]
    """transformers' `TrainingArguments` with the Neuron options."""


@dataclass
class Seq2SeqNeuronTrainingArguments(NeuronTrainingArgumentsMixin, Seq2SeqTrainingArguments):  # type: ignore[misc]
    """transformers' `Seq2SeqTrainingArguments` with the Neuron options."""
