"""The model states: the index of what the optimizer holds, and every tensor that it does not."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from neuronpar import dtypes, storage
from neuronpar.errors import CheckpointError, listing
from neuronpar.formats import torchzip
from neuronpar.layouts.deepspeed import folder
from neuronpar.layouts.deepspeed.partitions import cut_each
from neuronpar.layouts.deepspeed.saved import Saved
from neuronpar.layouts.disk import TRAINERS
from neuronpar.plan import Shape, View
from neuronpar.plan.chunked import Stored, widened

T = TypeVar("T")

_OWN = frozenset((
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params",
    "frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names",
    "csr_tensor_module_names", "skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size",
    "ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info", "num_experts",
    "ds_autoep_layers",
))  # fmt: skip


def clients(entries: Mapping[str, T]) -> dict[str, T]:
    """Those that are not DeepSpeed's own."""
    return {key: value for key, value in entries.items() if key not in _OWN}


def as_saved(name: str) -> str:
    """DeepSpeed names parameters by their modules, and `module` is a state dict, where this wrapper hides itself."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _by_saved_names(values: Mapping[str, T]) -> dict[str, T]:
    return {as_saved(name): value for name, value in values.items()}


class ModelStates:
    """Rank 0's. If they are `partitioned`, as at stage 3, each rank has a file and `module` has no parameter."""

    def __init__(self, where: str, names: Sequence[str], partitioned: bool) -> None:
        self._where, self._names, self._partitioned = where, names, partitioned
        name = folder.RANK_MODEL_STATES.format(0) if partitioned else folder.MODEL_STATES
        if name not in names:
            raise CheckpointError(f"{where} lacks {name}, which rank 0 writes and which names the parameters")
        self._saved = saved = Saved.read(storage.join(where, name))
        if (size := saved.get("mp_world_size", int, 1)) > 1:
            raise folder.not_covered(where, "tensor or pipeline parallelism", f"its mp_world_size of {size}")
        if saved.entries.get("num_experts") or saved.entries.get("ds_autoep_layers"):
            raise folder.not_covered(where, "expert parallelism (DeepSpeed's MoE or AutoEP)", name)
        self.client = clients(saved.entries)
        self.left_out = {f"{folder.CLIENT}.{key}": TRAINERS for key in self.client}
        self._module: dict[str, View] = {}
        for key, value in _by_saved_names(saved.named("module")).items():
            if (view := torchzip.as_view(value)) is None:
                self.left_out[key] = "not a tensor"
            else:
                self._module[key] = view

    def param_shapes(self, required: bool = True) -> list[dict[str, Shape]]:
        """The trained parameters of each flat group, in its order."""
        groups = self._saved.get("param_shapes", list, None if required else [])
        return [self._saved.shapes(group, "param_shapes") for group in groups]

    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._module)}

    def position(self) -> tuple[int, int | None]:
        """The steps that the run has taken, and the samples that it has seen if it says."""
        return self._saved.get("global_steps", int, 0), self._saved.get("global_samples", int, 0) or None

    def is_reordered(self) -> bool:
        """Whether a group is in another order than the model's, as round_robin_gradients leaves it.

        DeepSpeed then records the ranks' fragments as if it were not, unless there is alignment padding too.
        """
        config = self._saved.entries.get("ds_config")
        zero = config.get("zero_optimization") if isinstance(config, dict) else None
        if self._partitioned or self._saved.get("dp_world_size", int, 1) == 1:
            return False
        if isinstance(zero, dict):
            return bool(zero.get("round_robin_gradients"))
        order = self.order()  # the config is a file's name
        places = ([order.get(as_saved(name), 0) for name in group] for group in self.param_shapes(False))
        return any(own != sorted(own) for own in places)

    def may_lack_frozen(self, stage: int) -> bool:
        """From stage 2 on there is a list of frozen parameters, if only an empty one, unless they were excluded."""
        return stage > 1 and self._saved.entries.get("frozen_param_shapes", {}) is None

    def rank_files(self, size: int) -> list[str]:
        return folder.require_ranks(self._where, self._names, folder.RANK_MODEL_STATES, size)

    def state_dict(self, masters: Mapping[str, Stored]) -> dict[str, Stored]:
        """The masters, with frozen parameters and buffers in their type, and a tied tensor under all its names."""
        buffers = {as_saved(str(name)) for name in self._saved.get("buffer_names", list, [])}
        own = {name: view for name, view in self._module.items() if not self._partitioned or name in buffers}
        masters = _by_saved_names(masters)
        tensors: dict[str, Stored] = {**own, **_by_saved_names(self._frozen()), **masters}
        if any(master.dtype is dtypes.FLOAT32 for master in masters.values()):
            halves = (name for name, one in tensors.items() if one.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16))
            tensors |= {name: widened(tensors[name], dtypes.FLOAT32) for name in halves}
        aliases = self._aliases(masters)
        for alias, owner in aliases.items():
            if owner in tensors:
                tensors[alias] = tensors[owner]
            else:  # it was frozen, and excluded under its first name only
                tensors.pop(alias, None)
        others = {
            name: view for name, view in self._module.items() if name not in tensors and name not in aliases
        }
        if lost := [name for name, view in others.items() if 0 in view.shape]:
            raise CheckpointError(
                f"{self._saved.path} names {listing(lost, 4)}, but no file has their values. Parameters that are "
                "trainable but not given to the optimizer, and with old releases of DeepSpeed frozen and tied ones, "
                "are not saved at stage 3. Have the run save a gathered model, and convert that"
            )
        tensors |= others
        return {name: tensors[name] for name in {**self._module, **tensors} if name in tensors}

    def trained(self, masters: Collection[str]) -> set[str]:
        """The masters' names in the state dict, with every name of a tied one."""
        own = {*map(as_saved, masters)}
        return own | {alias for alias, owner in self._aliases(own).items() if owner in own}

    def _frozen(self) -> dict[str, Stored]:
        key = "frozen_param_fragments"
        shapes = self._saved.shapes(self._saved.named("frozen_param_shapes"), "frozen_param_shapes")
        if not (shapes and self._partitioned):
            return {name: self._saved.tensor(self._saved.named(key).get(name), name) for name in shapes}
        paths = self.rank_files(self._saved.get("dp_world_size", int))
        ranks = [self._saved, *storage.map_io(Saved.read, paths[1:], paths[-1])]
        fragments = [(saved, saved.named(key)) for saved in ranks]
        tensors: dict[str, Stored] = {}
        for name, shape in shapes.items():
            vectors = [saved.tensor(own.get(name), name) for saved, own in fragments]
            tensors.update(cut_each({name: shape}, len(ranks)).tensors(vectors))
        return tensors

    def _aliases(self, trained: Collection[str]) -> dict[str, str]:
        """Old releases do not list them, but a tied tensor that is whole has the same bytes under both names."""
        if "shared_params" in self._saved.entries:
            aliases = _by_saved_names(self._saved.named("shared_params"))
            if not all(isinstance(owner, str) for owner in aliases.values()):
                raise self._saved.damaged("shared_params")
            # Empty tensors all have one address, by which DeepSpeed takes them for one.
            own = {
                *trained,
                *(n for n, view in self._module.items() if 0 in view.shape and not self._partitioned),
            }
            return {alias: as_saved(owner) for alias, owner in aliases.items() if alias not in own}
        owners = {self._module[name]: name for name in trained if name in self._module}
        return {
            name: owners[view]
            for name, view in self._module.items()
            if 0 not in view.shape and owners.get(view, name) != name
        }
