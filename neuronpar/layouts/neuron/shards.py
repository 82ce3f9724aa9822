"""The rank files of a Neuron checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable, listing
from neuronpar.formats import torchzip, xser
from neuronpar.formats.state_dicts import Unopened, state_dict, unwrapped
from neuronpar.layouts import wrappers
from neuronpar.layouts.base import Rank
from neuronpar.layouts.binder import layer_of
from neuronpar.layouts.contents import NO_DRIFT, Drift
from neuronpar.layouts.disk import OPTIMIZER, Fold, Place
from neuronpar.layouts.neuron import cut, drift, folder, metadata, nxd_lora
from neuronpar.layouts.neuron.folder import RankFile
from neuronpar.plan import Tensor, View

HEADS = tuple(name.format("weight") for name in cut.HEAD)


def _tag(place: Place) -> str:
    return storage.parent(place.weights) if storage.basename(place.weights) == folder.MODEL else place.weights


def damaged(place: Place) -> list[str]:
    """NxD loads every file, while a reader here needs no list of tensors, and only some ranks' steps."""
    optim = storage.join(_tag(place), folder.OPTIM)
    found = xser.damaged_infos(place.weights)
    if storage.is_dir(optim):
        found += xser.damaged_infos(optim)
        with if_usable():  # whatever else is wrong is said when the optimizer is read
            for file in folder.rank_files(optim):
                found += [file.path] if torchzip.is_cut_short(file.path) else xser.damaged_tensors(file.path)
    return found


class Shards:
    """The rank files of one checkpoint, with the tensors in each that are really its own."""

    def __init__(self, place: Place) -> None:
        self.folder = place.weights
        self.tag = _tag(place)
        self.left_out: dict[str, str] = {}
        self.lora: object = None  # the settings that NxD saves with LoRA factors
        self._require_finished()
        self.files = folder.rank_files(place.weights)
        self.tp, self.pp, self.ep = (
            max(getattr(f.rank, axis) for f in self.files) + 1 for axis in ("tp", "pp", "ep")
        )
        self.stages = self._read_metadata(place.root)
        self.tp = max((stage.tp for stage in self.stages if stage.tp), default=self.tp)
        folder.require_grid(self.folder, self.files, self.tp, self.pp, self.ep)
        self._listed = frozenset().union(*(stage.owned or () for stage in self.stages))
        self._listings: dict[RankFile, Mapping[str, View]] = {}
        self._frozen: dict[RankFile, Mapping[str, View]] = {}
        self.notes: dict[str, None] = {}
        if storage.exists(storage.join(self.tag, folder.OPTIM)):
            self.left_out["optim/"] = OPTIMIZER

    def views(self, file: RankFile) -> Mapping[str, View]:
        if file not in self._listings:
            self._listings[file] = self._read_file(file)
        return self._listings[file]

    def opened(self, files: Sequence[RankFile], needed: Callable[[RankFile], Iterable[str]]) -> None:
        """Reads these files' headers, and those of their `needed` tensors, several at a time where that helps."""

        def open_one(file: RankFile) -> None:
            views = self.views(file)
            for name in needed(file):
                views.get(name)

        storage.map_io(open_one, files, self.files[-1].path)

    def unfolded(self, file: RankFile) -> Mapping[str, View]:
        """`views`, with the weights as they were before any LoRA factors were folded in."""
        return self._frozen.get(file) or self.views(file)

    def fold(self, fold: Fold) -> None:
        self._frozen = {file: nxd_lora.frozen(self.views(file)) for file in self.files}
        self._listings = {file: nxd_lora.folded(self.views(file), self.lora, fold) for file in self.files}

    def of_stage(self, stage: int) -> Mapping[str, View]:
        """Its first rank's tensors."""
        return self.views(next(file for file in self.files if file.rank.pp == stage))

    def layers(self, stage: int) -> list[int]:
        """The global numbers of a stage's layers, wherever the pipeline was cut."""
        return sorted({layer for name in self.of_stage(stage) if (layer := layer_of(name)) is not None})

    def in_order(self, rank: Rank, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As the model lists its parameters. The metadata has that order, as a state dict has."""
        views = self.views(next(file for file in self.files if file.rank == rank))
        listed = (self.stages[rank.pp].owned if self.stages else None) or views
        order = {name: index for index, name in enumerate(listed)}
        return sorted(tensors, key=lambda tensor: order.get(tensor.name, len(order)))

    def drift(self, names: Collection[str]) -> Drift:
        """Known only of optimum-neuron's trainer, and only where all copies are tensor-parallel ones."""
        from_trainer = any(stage.owned is not None for stage in self.stages)
        if from_trainer and len(self.files) == self.tp * self.pp:
            return Drift(names, drift.CAUSE)
        return NO_DRIFT

    def _require_finished(self) -> None:
        started, done = (
            storage.exists(storage.join(self.tag, name)) for name in (folder.STARTED, folder.DONE)
        )
        if started and not done:
            raise CheckpointError(
                f"{self.tag} has the marker '{folder.STARTED}' but not '{folder.DONE}', so its save did not "
                "finish. Use an earlier checkpoint"
            )

    def _read_metadata(self, root: str) -> list[metadata.Stage]:
        """Each stage's metadata, or none at all. Raises `pp` to what the metadata implies."""
        pattern = re.compile(folder.metadata_name(0)[:-1] + r"(\d{1,5})\.(json|pt)")
        numbers = {int(match[1]) for name in storage.listdir(self.tag) if (match := pattern.fullmatch(name))}
        self.pp = max(self.pp, max(numbers, default=0) + 1)
        # Upstream's rank files list every stage's tensors, and only the metadata tells which are real.
        from_optimum = (
            storage.exists(storage.join(root, folder.TRN_CONFIG))
            and storage.basename(self.tag) == folder.SHARDS
        )
        if not numbers and not (from_optimum and self.pp > 1):
            return []
        if missing := [
            folder.metadata_name(stage) + ".json" for stage in range(self.pp) if stage not in numbers
        ]:
            raise CheckpointError(f"{self.tag} has {self.pp} pipeline stages but lacks {listing(missing)}")
        return [metadata.read(self.tag, stage) for stage in range(self.pp)]

    def _read_file(self, file: RankFile) -> Mapping[str, View]:
        saved = xser.read(file.path)
        state = state_dict(unwrapped(saved), file.path)
        if saved.get("optimizer_state_dict"):  # optimum-neuron 0.0.21 and earlier keep it in the rank file
            self.left_out["optimizer_state_dict"] = OPTIMIZER
        self.lora = state.get(nxd_lora.SETTINGS) or self.lora
        if not self.stages:  # NxD saves whatever module it is given
            state = self._without_wrappers(state)
        owned = self.stages[file.rank.pp].owned if self.stages else None
        if owned is not None and self.pp > 1:
            # A tied head is real on the last stage, though no metadata lists it.
            real = {*owned, *(HEADS if file.rank.pp == self.pp - 1 else ())}
            foreign = {name for name in state if name not in real and (name in self._listed or name in HEADS)}
            if foreign:
                self.left_out["other stages' tensors in each rank file"] = (
                    "they were never loaded and hold garbage"
                )
            state = {name: value for name, value in state.items() if name not in foreign}
        if file.rank.ep:  # with xser, all but the experts are only listed here, and stored by the first rank
            state = {n: x for n, x in state.items() if cut.EXPERTS in n or not isinstance(x, xser.Deferred)}
        return Unopened(state)

    def _without_wrappers(self, state: Mapping[str, object]) -> dict[str, object]:
        own = {name: value for name, value in state.items() if name != nxd_lora.SETTINGS}
        nested = any(name.startswith("model.model.") for name in own)  # as in a Lightning module
        own, notes = wrappers.unwrapped(own, "model." if nested else "")
        self.notes.update(dict.fromkeys(notes))
        return own
