"""Everything that a conversion will write, worked out from headers alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from neuronpar import storage
from neuronpar.arithmetic import choices
from neuronpar.checkpoint.cast import Casting
from neuronpar.checkpoint.contents import Contents
from neuronpar.errors import LayoutError
from neuronpar.formats import jsonfile
from neuronpar.formats.bulk import no_collection
from neuronpar.layouts import Layout
from neuronpar.models import Model, fp8
from neuronpar.plan import Frame
from neuronpar.storage import side_files

_DEQUANTIZE = "dequantize with --dtype bf16"


@dataclass(frozen=True)
class Blueprint:
    """Files by their names relative to the destination."""

    files: dict[str, Frame]
    copies: dict[str, str]  # side files, with the path to copy each from
    markers: Sequence[str]  # of `files`, those that make the output look complete, in the order to write
    notes: Sequence[str]
    warnings: Sequence[str]

    def nbytes(self) -> int:
        copied = sum(storage.open_store(path).size for path in self.copies.values())
        return copied + sum(frame.size for frame in self.files.values())

    def sources(self, weights: Contents) -> list[str]:
        """Every file that the output is made from."""
        return [*weights.files, *self.copies.values(), storage.join(weights.root, weights.config_name)]


@no_collection()
def draw(casting: Casting, layout: Layout) -> Blueprint:
    """Raises LayoutError if the layout cannot hold the model."""
    weights = casting.weights
    keeps_fp8 = bool(weights.scaled) and not casting.dequantizes
    if keeps_fp8 and not layout.holds_scales:
        raise LayoutError(f"a {layout.name} checkpoint cannot hold block-scaled FP8 weights; {_DEQUANTIZE}")
    try:
        output = weights.output(layout, casting.entries)
    except fp8.SplitBlock as error:
        working = _tp_keeping_blocks(casting, layout)
        raise LayoutError(
            f"{error}; {f'tp can be {choices(working)}, or ' if working else ''}{_DEQUANTIZE}"
        ) from None
    config = output.config_folder + weights.config_name
    files = {**output.files, config: Frame(jsonfile.dumps({**casting.config(), **output.config}))}
    markers = [*output.markers, config]
    return Blueprint(files, side_files.find(weights.side_folders), markers, output.notes, output.warnings)


def _tp_keeping_blocks(casting: Casting, layout: Layout) -> list[int]:
    model = Model(casting.weights.config)
    working = []
    for tp in layout.sizes(model).get("tp", ()):
        other = replace(layout, tp=tp)  # type: ignore[call-arg]
        try:
            other.check(model)
            for rank in other.ranks(model):
                for tensor in other.tensors(model, rank) if rank.tp < 2 else ():
                    casting.entries(tensor)
        except LayoutError:
            continue
        working.append(tp)
    return working
