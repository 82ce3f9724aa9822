"""What the configs of every generation share, with the layout and rank that they stand for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from neuronpar.arithmetic import smallest_kv_multiplier
from neuronpar.compat.optimum_neuron import runtime
from neuronpar.compat.optimum_neuron.generations import Habits
from neuronpar.compat.optimum_neuron.stored_config import StoredConfig
from neuronpar.layouts import Neuron, Rank
from neuronpar.models import Model


# A dataclass takes its bases' fields from the last base to the first. These two are classes of their own
# so that `parallelize_embeddings` can come second, or not at all.
@dataclass
class _FirstField:
    tensor_parallel_size: int = 1


@dataclass
class _EmbeddingsField(_FirstField):
    parallelize_embeddings: bool = True


@dataclass
class BaseConfig(StoredConfig, _FirstField):
    sequence_parallel_enabled: bool = False
    kv_size_multiplier: int | None = None
    pipeline_parallel_size: int = 1
    virtual_pipeline_parallel_size: int = 1
    pipeline_parallel_num_microbatches: int = 1
    pipeline_parallel_use_zero1_optimizer: bool = False
    gradient_checkpointing: bool = False
    checkpoint_dir: str | Path | None = None
    num_local_ranks_per_step: int = 8
    use_xser: bool = True
    async_save: bool = False
    fuse_qkv: bool = False
    recompute_causal_mask: bool = True

    _habits: ClassVar[Habits]

    def __post_init__(self) -> None:
        for name in ("tensor_parallel_size", "pipeline_parallel_size"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be an integer, not {getattr(self, name)!r}")
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be 1 or more, not {getattr(self, name)}")
        if isinstance(self.checkpoint_dir, str):
            self.checkpoint_dir = Path(self.checkpoint_dir)
        self._runtime.start()
        self._make_groups()

    def _make_groups(self) -> None:
        self._runtime.make_groups(*self._sizes)

    @property
    def _runtime(self) -> runtime.TorchRuntime:
        return runtime.current(self._habits)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.tensor_parallel_size, self.pipeline_parallel_size

    @property
    def model_parallelism_enabled(self) -> bool:
        """Whether the tensor-parallel size or the pipeline-parallel size is above 1."""
        return max(self._sizes) > 1

    def auto_kv_size_multiplier(self, num_key_value_heads: int) -> int:
        """The fewest copies of each KV head that the tensor-parallel ranks can share equally."""
        multiplier = smallest_kv_multiplier(num_key_value_heads, self.tensor_parallel_size)
        if self.kv_size_multiplier not in (None, multiplier):
            raise ValueError(
                f"kv_size_multiplier is {self.kv_size_multiplier}, but {num_key_value_heads} KV heads at "
                f"tensor_parallel_size={self.tensor_parallel_size} call for {multiplier}; leave it unset"
            )
        return multiplier

    @property
    def data_parallel_rank(self) -> int:
        """Which copy of the model this process belongs to."""
        return self._runtime.index(*self._sizes, "dp")

    def process_group(self, axis: runtime.Axis) -> Any:
        """This process's "tp", "pp" or "dp" group. With both sizes 1, every rank must make the first call."""
        if axis not in ("tp", "pp", "dp"):
            raise ValueError(f"axis can be 'tp', 'pp' or 'dp', not {axis!r}")
        return self._runtime.group(*self._sizes, axis)

    @property
    def layout(self) -> Neuron:
        """The layout of the trainer's shards, for `convert`, `load_into` and `save_shard`.

        `parallelize_embeddings` plays no part, since optimum-neuron's models do not read it.
        """
        return Neuron(
            tp=self.tensor_parallel_size,
            pp=self.pipeline_parallel_size,
            vpp=self.virtual_pipeline_parallel_size if self.pipeline_parallel_size > 1 else 1,
            fuse_qkv=self.fuse_qkv,
            kv_size_multiplier=self.kv_size_multiplier,
            xser=self.use_xser,
        )

    @property
    def rank(self) -> Rank:
        """This process's place in `layout`."""
        backend = self._runtime
        return Rank(tp=backend.index(*self._sizes, "tp"), pp=backend.index(*self._sizes, "pp"))

    def check(self, model_config: Any) -> None:
        """Raises `LayoutError`, naming the sizes that would work, unless the model can be cut this way.

        `model_config` is a transformers config, its dict, or the path of its file or folder.
        """
        self.layout.check(Model.from_config(model_config))


@dataclass
class EarlyConfig(BaseConfig, _EmbeddingsField):
    """Before 0.4, a config keeps the sizes that it is given."""

    @property
    def should_parallelize(self) -> bool:
        """The same as `model_parallelism_enabled`."""
        return self.model_parallelism_enabled

    @property
    def data_parallel_size(self) -> int:
        """The number of copies of the model."""
        return self._runtime.copies(*self._sizes)
