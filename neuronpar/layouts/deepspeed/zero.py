"""ZeRO's optimizer files, which hold each rank's partition of the masters and of the moments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats.pickles import Record
from neuronpar.layouts.deepspeed import folder
from neuronpar.layouts.deepspeed.partitions import Group, cut_each, cut_together
from neuronpar.layouts.deepspeed.saved import Saved
from neuronpar.layouts.optimizer import adam
from neuronpar.plan import Shape
from neuronpar.plan.chunked import Stored

_MOST_RANKS = 1_000_000


class Zero(NamedTuple):
    """`ranks` has what each saved of its optimizer."""

    stage: int
    ranks: Sequence[Saved]

    def groups(self, shapes: Sequence[Mapping[str, Shape]]) -> list[Group]:
        """The partition of each flat group, given the `param_shapes` of the model states."""
        if self.stage == 3:
            return [cut_each(own, len(self.ranks)) for own in shapes]
        first, key = self.ranks[0], "param_alignment_paddings"
        paddings = first.get(key, list, [[0] * len(own) for own in shapes])
        _require_groups(first, paddings, len(shapes))
        groups = []
        for own, padding in zip(shapes, paddings, strict=True):
            if not isinstance(padding, list) or len(padding) != len(own):
                raise first.damaged(key)
            groups.append(cut_together(own, [first.counts([n], key)[0] for n in padding], len(self.ranks)))
        return groups

    def masters(self, groups: Sequence[Group]) -> dict[str, Stored]:
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        vectors, omitted = [], []
        for saved in self.ranks:
            vectors.append([saved.tensor(value, key) for value in saved.get(key, list)])
            paddings = saved.get("group_paddings", list, [0] * len(groups))
            omitted.append([saved.counts([n], "group_paddings")[0] for n in paddings])
            _require_groups(saved, vectors[-1], len(groups))
            _require_groups(saved, paddings, len(groups))
        tensors: dict[str, Stored] = {}
        for i, group in enumerate(groups):
            tensors.update(group.tensors([own[i] for own in vectors], [own[i] for own in omitted]))
        return tensors

    def inner(self, saved: Saved) -> object:
        """The state dict of the optimizer proper, whose parameters are a rank's vectors."""
        return saved.entries.get("optimizer_state_dict" if self.stage == 3 else "base_optimizer_state")

    def states(self, saved: Saved) -> dict[object, dict[str, Any]]:
        """By the number of a flat group, the state that the optimizer proper keeps for a rank's vector."""
        inner = self.inner(saved)
        states = inner.get("state") if isinstance(inner, dict) else None
        pairs = states.items() if isinstance(states, dict) else ()
        return {key: one for key, one in pairs if isinstance(one, dict)}

    def require_recorded(self, groups: Sequence[Group]) -> None:
        """Stages 1 and 2 also record each rank's fragments, which shows files that have traded places."""
        for index, group in enumerate(groups):
            expected: list[dict[str, Shape]] = [{} for _ in self.ranks]
            for name, fragments in group.fragments.items():
                for rank, at, elements in fragments:
                    expected[rank][name] = at, len(elements)
            for saved, own in zip(self.ranks, expected, strict=True):
                for recorded in saved.get("param_slice_mappings", list, [])[index : index + 1]:
                    _require_same_places(saved, saved.by_name(recorded, "param_slice_mappings"), own)


def _require_same_places(saved: Saved, recorded: Mapping[str, object], expected: Mapping[str, Shape]) -> None:
    for name, address in recorded.items():
        fields = saved.by_name(getattr(address, "state", None), "param_slice_mappings")
        if fields.get("numel") and (fields.get("start"), fields["numel"]) != expected.get(name):
            raise CheckpointError(
                f"{saved.path} has its part of {plain(name)} elsewhere than the model states and its rank imply. "
                "Are the files from different runs, or renamed?"
            )


def read(where: str, names: Sequence[str]) -> Zero:
    """From the folder `where`, which has the files `names`."""
    matches = sorted(filter(None, map(folder.OPTIM_STATES.fullmatch, names)), key=lambda match: int(match[2]))
    if not matches:
        raise CheckpointError(
            f"{where} has no *_optim_states.pt files. At ZeRO stage 3 they hold the only copy of the weights"
        )
    if len({match[1] for match in matches}) > 1:
        raise CheckpointError(
            f"{where} has optimizer files both with and without bf16_ in front, which are from different runs; move "
            "the stale ones away"
        )
    first = _optimizer(storage.join(where, matches[0][0]))
    stage, size = _stage(first), _size(first)
    pattern = (matches[0][1] or "") + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    paths = folder.require_ranks(where, names, pattern, size)
    if surplus := [match[0] for match in matches[size:]]:
        raise CheckpointError(
            f"{first.path} is one of {size} partitions, but there is also {listing(surplus)}. Those are left from "
            "a run on more ranks, or are replicas as MiCS saves them; move them away"
        )
    zero = Zero(stage, [first, *storage.map_io(_optimizer, paths[1:], paths[-1])])
    _require_one_save(zero)
    return zero


def _optimizer(path: str) -> Saved:
    saved = Saved.read(path).inner("optimizer_state_dict")
    if "zero_stage" not in saved.entries:
        raise folder.not_covered(path, "DeepSpeed's separate bfloat16 optimizer", "its lack of a zero_stage")
    if isinstance(saved.entries.get("base_optimizer_state"), list):
        raise folder.not_covered(path, "elastic_checkpoint", "its base_optimizer_state")
    if saved.entries.get("ds_zero_partition_groups"):
        raise folder.not_covered(path, "expert parallelism (AutoEP)", "its ds_zero_partition_groups")
    return saved


def _stage(saved: Saved) -> int:
    stage = saved.entries["zero_stage"]
    stage = stage.args[0] if isinstance(stage, Record) and stage.args else stage  # a member of an enum
    if stage not in (1, 2, 3):
        raise saved.damaged("zero_stage")
    return int(stage)


def _size(saved: Saved) -> int:
    """Stages 1 and 2 have a count for each group."""
    counts = saved.entries.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts]
    if not counts or not all(type(count) is int and 0 < count <= _MOST_RANKS for count in counts):
        raise saved.damaged("partition_count")
    if len(set(counts)) > 1:
        raise folder.not_covered(saved.path, "expert parallelism", "its partition_count")
    return int(counts[0])


def _require_groups(saved: Saved, each: Sequence[object], count: int) -> None:
    if len(each) != count:
        raise CheckpointError(
            f"{saved.path} has {len(each)} groups of parameters, but the model states have {count}. Are the files "
            "from different runs?"
        )


def _require_one_save(zero: Zero) -> None:
    first, *others = zero.ranks
    for saved in others:
        for what, of in (("stages", _stage), ("numbers of ranks", _size)):
            if of(saved) != of(first):
                raise CheckpointError(
                    f"{first.path} and {storage.basename(saved.path)} were saved at different {what}, so they are not "
                    "parts of one checkpoint. Did a save over an earlier one stop halfway?"
                )
    adam.require_one_step({saved.path: zero.states(saved) for saved in zero.ranks})
