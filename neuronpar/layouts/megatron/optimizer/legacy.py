"""Reading the optimizer of the legacy torch format, which each rank's folder has a part of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError
from neuronpar.formats import torchzip
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.megatron import folder
from neuronpar.layouts.megatron.args.saved import Args
from neuronpar.layouts.megatron.optimizer import flat, run
from neuronpar.plan import Held


def read(
    folders: Mapping[Rank, str],
    needed: Collection[Rank],
    chunks_of: Callable[[Rank], flat.Chunks],
    types: Mapping[str, DType],
    args: Args,
    contents: Contents,
    tensors: bool,
) -> Trained | None:
    """`types` are those of the `needed` ranks' parameters, as far as `contents` may lack them."""

    def saved_by(rank: Rank) -> Any:
        return torchzip.read(storage.join(folders[rank], folder.RANK_FILE))

    common, last = saved_by(Rank()), max(folders, key=lambda rank: rank.pp)
    if not (optimizers := run.chained(common.get("optimizer"))):
        return None
    distributed = not run.inner(optimizers[0]).get("state")
    groups = run.groups_in([*optimizers, *(run.chained(saved_by(last).get("optimizer")) if last.pp else ())])
    form = f"Megatron's {'distributed' if distributed else 'plain'} optimizer in the legacy format"
    training = run.training(form, contents.model, common, groups, args, folders[Rank()])
    training = replace(training, masters=distributed or "fp32_from_fp16_params" in optimizers[0])
    apart = any(group.get("is_expert_parallel") for group in groups)
    contents = replace(contents, types={**types, **contents.types})

    def held(rank: Rank) -> Iterator[Held]:
        where = storage.join(folders[rank], folder.DISTRIBUTED if distributed else folder.RANK_FILE)
        if not storage.exists(where):
            raise CheckpointError(f"{where} is missing, so the save did not finish or was not copied whole")
        saved = torchzip.read(where) if distributed else saved_by(rank).get("optimizer")
        every = saved if isinstance(saved, list) else [saved]
        # The experts' optimizer is the last. Only the first of the ranks that share one gathers its state.
        for experts, own in ((False, every[:-1]), (True, every[-1:])) if apart else ((None, every),):
            if not all(own):
                continue
            if distributed:
                yield from flat.of_coalesced(contents, chunks_of(rank), experts, own, args, rank.pp, where)
            else:
                yield from flat.of_numbered(contents, chunks_of(rank), experts, own[0], args, where)

    ranks = sorted(needed, key=lambda rank: (rank.pp, rank.ep, rank.tp)) if tensors else []
    return training, [one for own in storage.map_io(lambda rank: list(held(rank)), ranks) for one in own]
