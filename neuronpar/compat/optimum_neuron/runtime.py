"""The seam between the drop-in classes and what they run on.

`TorchRuntime` needs only torch.distributed. `XlaRuntime` makes optimum-neuron's calls to torch-xla, and
`NeuronRuntime` adds its calls to neuronx-distributed.
"""

import os
import sys
from datetime import timedelta
from importlib import import_module
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from neuronpar.arithmetic import choices, divisors
from neuronpar.compat.optimum_neuron import environment
from neuronpar.compat.optimum_neuron.generations import Habits
from neuronpar.compat.sources import is_installed
from neuronpar.errors import LayoutError

Axis = Literal["tp", "pp", "dp"]

_NXD_NAMES = {"tp": "tensor_model", "pp": "pipeline_model", "dp": "data"}
calls = 0  # of `current`, by which the pytest plugin knows that a test has used a drop-in class


class Process(NamedTuple):
    backend: str | None  # None for a lone process with no group
    world_size: int
    rank: int
    local_rank: int


class Sizes(NamedTuple):
    tp: int
    pp: int
    dp: int


def current(habits: Habits) -> "TorchRuntime":
    """USE_TORCH_XLA=0 hides torch-xla, as it does from transformers and accelerate."""
    global calls
    calls += 1
    wanted = os.environ.get("USE_TORCH_XLA", "1").lower() in ("1", "on", "yes", "true")
    if not (wanted and is_installed("torch_xla")):
        return TorchRuntime(habits)
    return NeuronRuntime(habits) if is_installed("neuronx_distributed") else XlaRuntime(habits)


def data_parallel_size(world_size: int, tp: int, pp: int) -> int:
    if world_size % (tp * pp):
        raise LayoutError(
            f"{world_size} processes do not divide over tensor_parallel_size={tp} and "
            f"pipeline_parallel_size={pp}; start a multiple of {tp * pp} processes, or choose sizes whose "
            f"product is {choices(divisors(world_size))}"
        )
    return world_size // (tp * pp)


def _members(world_size: int, tp: int, pp: int, axis: Axis) -> list[list[int]]:
    """The global ranks of each group along `axis`. As in NxD, TP varies fastest and PP slowest."""
    grid = torch.arange(world_size).reshape(pp, data_parallel_size(world_size, tp, pp), tp)
    rows = grid.movedim(("pp", "dp", "tp").index(axis), -1).flatten(0, 1)
    return list(rows.tolist())


# This rank's group in each division of the world, for as long as the default group lives.
_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
# The sizes that `settle` gave first, for as long.
settled: WeakKeyDictionary[Any, Sizes] = WeakKeyDictionary()


class TorchRuntime:
    """Any process group that exists, or else a gloo group under torchrun, or else one process."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits

    def prepare(self) -> None:
        """Sets up the process as must be done before its group starts."""
        environment.set_compiler_flags(amp=self._wants_amp_flags())

    def _wants_amp_flags(self) -> bool:
        return self._habits.amp_flags and os.environ.get(environment.USE_AMP) == "true"

    def adapt_accelerate(self) -> None:
        """Makes accelerate drive this runtime's device. It knows the CPU already."""

    def device(self) -> Any:
        return torch.device("cpu")

    def start(self, timeout: timedelta | None = None) -> None:
        """Joins the launcher's process group, if there is a launcher and no group yet."""
        if not dist.is_initialized() and os.environ.get("TORCHELASTIC_RUN_ID"):
            self._init_process_group(timeout)

    def _init_process_group(self, timeout: timedelta | None) -> None:
        dist.init_process_group(backend="gloo", timeout=timeout)

    def process(self) -> Process:
        if not dist.is_initialized():
            return Process(None, 1, 0, 0)
        rank = dist.get_rank()
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return Process(str(dist.get_backend()), dist.get_world_size(), rank, local_rank)

    def barrier(self) -> None:
        if dist.is_initialized():
            dist.barrier()

    def make_groups(self, tp: int, pp: int) -> None:
        """Collective, the first time that it meets these sizes."""
        if tp * pp > 1:
            for axis in ("tp", "dp", "pp"):
                self.group(tp, pp, axis)

    def settle(self, tp: int, pp: int) -> Sizes:
        """The process's one set of sizes, by NxD's rule: the first call decides, within the world's size."""
        if not dist.is_initialized():
            self.make_groups(tp, pp)  # which refuses any size but 1
            return Sizes(1, 1, 1)
        if dist.group.WORLD not in settled:
            sizes = self._capped(tp, pp)
            self.make_groups(sizes.tp, sizes.pp)
            settled[dist.group.WORLD] = sizes
        return settled[dist.group.WORLD]

    def _capped(self, tp: int, pp: int) -> Sizes:
        world_size = self.process().world_size
        tp, pp = min(tp, world_size), min(pp, world_size)
        return Sizes(tp, pp, data_parallel_size(world_size, tp, pp))

    def copies(self, tp: int, pp: int) -> int:
        """The data-parallel size."""
        return data_parallel_size(self.process().world_size, tp, pp)

    def group(self, tp: int, pp: int, axis: Axis) -> Any:
        self._require_process_group(tp, pp)
        members = _members(dist.get_world_size(), tp, pp, axis)
        if len(members) == 1:
            return dist.group.WORLD
        known = _groups.setdefault(dist.group.WORLD, {})
        if str(members) not in known:
            known[str(members)], _ = dist.new_subgroups_by_enumeration(members)
        return known[str(members)]

    def index(self, tp: int, pp: int, axis: Axis) -> int:
        """This process's rank along `axis`."""
        process = self.process()
        members = _members(process.world_size, tp, pp, axis)
        return next(ranks.index(process.rank) for ranks in members if process.rank in ranks)

    def _require_process_group(self, tp: int, pp: int) -> None:
        if not dist.is_initialized():
            raise ValueError(
                f"tensor_parallel_size={tp} with pipeline_parallel_size={pp} needs a process group; start "
                f"the script with `torchrun --nproc-per-node {tp * pp}`, call init_process_group first or, "
                "in a test, use neuronpar.testing.pretend_world"
            )


class XlaRuntime(TorchRuntime):
    def prepare(self) -> None:
        super().prepare()
        environment.set_process_variables()
        if self._wants_amp_flags():
            torch.cuda.is_bf16_supported = _always  # torch.autocast asks CUDA on behalf of XLA devices
        self.adapt_accelerate()

    def adapt_accelerate(self) -> None:
        # accelerate takes its XLA paths only on a TPU or a GPU, and Neuron cores are neither.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "accelerate" and "is_torch_xla_available" in vars(module):
                vars(module).update(is_torch_xla_available=_always, xm=_xla_model())

    def _init_process_group(self, timeout: timedelta | None) -> None:
        import_module("torch_xla.distributed.xla_backend")  # registers the back end
        method = self._habits.init_method
        dist.init_process_group(backend="xla", **({"init_method": method} if method else {}))

    def device(self) -> Any:
        return _xla_model().xla_device()

    def _yields(self) -> bool:
        return self._habits.yields_to_group and dist.group.WORLD is not None and dist.get_backend() != "xla"

    def process(self) -> Process:
        if self._yields():
            return super().process()
        xr = import_module("torch_xla.runtime")
        return Process("xla", xr.world_size(), xr.global_ordinal(), _xla_model().get_local_ordinal())

    def barrier(self) -> None:
        if self._yields():
            super().barrier()
        else:
            _xla_model().rendezvous("accelerate.utils.wait_for_everyone")


class NeuronRuntime(XlaRuntime):
    """NxD holds one set of groups for the process, and its layers need them even at sizes of 1."""

    def __init__(self, habits: Habits) -> None:
        super().__init__(habits)
        self._nxd = import_module("neuronx_distributed.parallel_layers").parallel_state

    def make_groups(self, tp: int, pp: int) -> None:
        self._require_process_group(tp, pp)
        self.copies(tp, pp)  # NxD would silently cap a size that is too large
        if not self._nxd.model_parallel_is_initialized():
            self._nxd.initialize_model_parallel(
                tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp
            )

    def settle(self, tp: int, pp: int) -> Sizes:
        self._require_process_group(tp, pp)
        if not self._nxd.model_parallel_is_initialized():
            self._capped(tp, pp)  # for an error that names the sizes that would work
            self._nxd.initialize_model_parallel(
                tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp
            )
        return Sizes(*self._sizes(), self._nxd.get_data_parallel_size())

    def copies(self, tp: int, pp: int) -> int:
        """Groups that exist have the last word, as in a test that is one rank of several."""
        short = self.process().world_size < tp * pp
        if short and self._nxd.model_parallel_is_initialized() and self._sizes() == (tp, pp):
            return int(self._nxd.get_data_parallel_size())
        return super().copies(tp, pp)

    def _sizes(self) -> tuple[int, int]:
        return self._nxd.get_tensor_model_parallel_size(), self._nxd.get_pipeline_model_parallel_size()

    def group(self, tp: int, pp: int, axis: Axis) -> Any:
        return self._ask(tp, pp, axis, "group")

    def index(self, tp: int, pp: int, axis: Axis) -> int:
        return int(self._ask(tp, pp, axis, "rank"))  # on Trainium2 the order is not always the plain grid's

    def _ask(self, tp: int, pp: int, axis: Axis, what: str) -> Any:
        self.make_groups(tp, pp)
        if (actual := self._sizes()) != (tp, pp):
            raise LayoutError(
                f"the config has tp={tp} and pp={pp}, but neuronx-distributed was set up earlier with "
                f"tp={actual[0]} and pp={actual[1]}; use those sizes, or call destroy_model_parallel() first"
            )
        return getattr(self._nxd, f"get_{_NXD_NAMES[axis]}_parallel_{what}")()


def _xla_model() -> Any:
    return import_module("torch_xla.core.xla_model")


def _always(*args: object, **kwargs: object) -> bool:
    return True
