"""The arguments of optimum-neuron 0.2 and 0.3: a mixin for those of transformers 4 and 5."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from accelerate.state import PartialState
from transformers import TrainingArguments, training_args

from neuronpar.compat.optimum_neuron import environment, runtime
from neuronpar.compat.optimum_neuron.config_base import EarlyConfig
from neuronpar.compat.optimum_neuron.generations import Habits
from neuronpar.compat.optimum_neuron.options import HELP, config_fields, fold_accumulation, option
from neuronpar.compat.optimum_neuron.state_base import BaseAcceleratorState

if TYPE_CHECKING:
    _Base = TrainingArguments  # whose fields and methods the mixin uses
else:
    _Base = object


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
class BaseMixin(_Base):  # type: ignore[misc,valid-type]
    skip_cache_push: bool = option(False, HELP["skip_cache_push"])
    half_precision_backend: str = option(
        "xla", "What casts to bf16: the compiler (xla) or torch.autocast (amp).", choices=["xla", "amp"]
    )
    zero_1: bool = option(False, HELP["zero_1"])
    tensor_parallel_size: int = option(1, HELP["tensor_parallel_size"])
    disable_embedding_parallelization: bool = option(False, "Keep the whole embedding on every rank.")
    disable_sequence_parallel: bool = option(False, HELP["disable_sequence_parallel"])
    neuron_cc_optlevel: int | None = option(None, "The compiler's -O level.", choices=[1, 2, 3])
    pipeline_parallel_size: int = option(1, HELP["pipeline_parallel_size"])
    pipeline_parallel_num_microbatches: int = option(-1, HELP["pipeline_parallel_num_microbatches"])
    kv_size_multiplier: int | None = option(None, HELP["kv_size_multiplier"])
    num_local_ranks_per_step: int = option(8, HELP["num_local_ranks_per_step"])
    use_xser: bool = option(True, HELP["use_xser"])
    async_save: bool = option(False, HELP["async_save"])
    fuse_qkv: bool = option(False, HELP["fuse_qkv"])
    recompute_causal_mask: bool = option(True, HELP["recompute_causal_mask"])

    _habits: ClassVar[Habits]
    _config_class: ClassVar[type[EarlyConfig]]
    _partial_state_class: ClassVar[type[PartialState]]
    _accelerator_state_class: ClassVar[type[BaseAcceleratorState]]

    def __post_init__(self) -> None:
        self._refuse_unsupported()
        if self.pipeline_parallel_size > 1:
            fold_accumulation(self, evaluates=True)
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

    def _set_environment(self) -> None:
        if self.neuron_cc_flags_model_type is not None:
            os.environ[environment.MODEL_TYPE] = self.neuron_cc_flags_model_type
        amp = self.bf16 and self.half_precision_backend == "amp"
        os.environ[environment.USE_AMP] = "true" if amp else "false"
        if self.neuron_cc_optlevel is not None:
            environment.set_optimization_level(self.neuron_cc_optlevel)
        backend = runtime.current(self._habits)
        backend.prepare()
        backend.start(timedelta(seconds=self.ddp_timeout))

    def _make_config(self) -> EarlyConfig:
        recompute = getattr(self, "activation_checkpointing", None)  # its name in newer transformers
        return self._config_class(
            parallelize_embeddings=not self.disable_embedding_parallelization,
            gradient_checkpointing=bool(self.gradient_checkpointing if recompute is None else recompute),
            **config_fields(self),
        )

    @cached_property
    def _setup_devices(self) -> Any:
        with _transformers_sees(
            PartialState=self._partial_state_class, AcceleratorState=self._accelerator_state_class
        ):
            return super()._setup_devices

    @property
    def neuron_cc_flags_model_type(self) -> str | None:
        """The compiler's `--model-type`. A subclass may return None to set none."""
        return "transformer"

    @property
    def place_model_on_device(self) -> bool:
        # transformers 5 says None where 4 says True.
        """Whether the trainer moves the model to the device. It does not if the model is cut over ranks."""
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
        """The number of processes, or `dp_size` while `world_size_should_behave_as_dp_size` is true."""
        return self.dp_size if self.world_size_should_behave_as_dp_size else int(super().world_size)

    @property
    def world_size_should_behave_as_dp_size(self) -> bool:
        """Whether `world_size` counts copies of the model, and not processes. It can be set."""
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
