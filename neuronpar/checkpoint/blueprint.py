"""Everything that a job will write, worked out from headers alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from neuronpar import storage
from neuronpar.arithmetic import choices
from neuronpar.checkpoint import manifest, run_record
from neuronpar.errors import LayoutError, OutputError, listing
from neuronpar.formats import jsonfile
from neuronpar.layouts import OnDisk, Rank
from neuronpar.layouts.contents import Contents, renamed
from neuronpar.layouts.disk import Output
from neuronpar.models import Model
from neuronpar.models.companions import SplitBlock
from neuronpar.models.config import DTYPE_KEYS, amended
from neuronpar.plan import Entry, Frame, Limits, Piece, Source, uncovered, whole
from neuronpar.storage.side_files import is_tokenizer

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


def draw(contents: Contents, layout: OnDisk) -> Blueprint:
    """Raises LayoutError unless every logical tensor has its place in the files."""
    model = contents.model
    if model.companions and not layout.holds_companions:
        raise LayoutError(f"a {layout.name} checkpoint cannot hold block-scaled FP8 weights; {_DEQUANTIZE}")
    if contents.training and model.is_adapter and not layout.trains_adapters:
        raise LayoutError(
            f"an adapter's optimizer is written only with --to hf, not for {layout.name}. A loop that steps "
            "torch's optimizer itself resumes with neuronpar.load_into(model, FOLDER, optimizer=optimizer). To go on "
            "under DeepSpeed at another size, use DeepSpeed's own ds_to_universal"
        )
    try:
        output = (
            layout.training_output(contents) if contents.training else layout.output(model, contents.entries)
        )
    except SplitBlock as error:
        working = _tp_keeping_blocks(contents, layout)
        raise LayoutError(
            f"{error}; {f'tp can be {choices(working)}, or ' if working else ''}{_DEQUANTIZE}"
        ) from None
    extras: list[Entry] = []
    if model.has_table and not layout.by_name:
        aside = dict(model.extras)
        for piece in _pieces(output) if aside else ():
            aside.pop(piece.name, None)
        extras = [entry for extra in aside.items() for entry in contents.entries(whole(*extra))]
        manifest.add(output, model, extras)
    side_files = dict(contents.side_files)
    if output.tokenizer_folder:
        side_files |= {output.tokenizer_folder + n: one for n, one in side_files.items() if is_tokenizer(n)}
    if run := contents.training:
        states = run_record.states_of(contents, extras, layout.keeps_masters)
        # With no table, tensors are read back under the names that they are stored with.
        recorded = run if model.has_table else run.stored_as(layout.tensors(model, Rank()))
        output.files |= run_record.frames(recorded, model, states)
        output.warnings = [*run.warnings, *output.warnings]
        side_files |= run_record.kept_files(run)
    _require_whole(contents, layout, output)
    files, markers = dict(output.files), list(output.markers)
    if config := replace(contents, model=model.having(config={**model.config, **output.config})).config:
        markers.append(output.config_folder + model.config_name)
        files[markers[-1]] = Frame(jsonfile.dumps(config))
    files |= {name: Frame(data) for name, data in side_files.items() if isinstance(data, bytes)}
    copies = {name: path for name, path in side_files.items() if isinstance(path, str)}
    notes, warnings = [*output.notes], [*output.warnings]
    if model.metadata and not output.holds_metadata:
        # Where there is a config, that is what loaders go by.
        (notes if model.config else warnings).append(
            f"only safetensors files have a place for the source's metadata, so {listing(model.metadata)} is left out"
        )
    return Blueprint(files, copies, markers, notes, warnings)


def beside(blueprint: Blueprint, contents: Contents, root: str) -> Blueprint:
    """Without the config and the side files that the folder `root` has."""
    model, present = contents.model, set(storage.listdir(root))
    kept = {name for name in contents.side_files if name.partition("/")[0] in present}
    copies = {name: path for name, path in blueprint.copies.items() if name not in kept}
    files = {name: frame for name, frame in blueprint.files.items() if name not in kept}
    config = model.config_name
    if config not in present:
        return replace(blueprint, files=files, copies=copies)
    staying = jsonfile.read(storage.join(root, config))
    if not _describes(staying, contents):
        raise OutputError(f"these weights need another {config} than the one in {root}; write them elsewhere")
    files.pop(config, None)
    markers = [marker for marker in blueprint.markers if marker != config]
    warnings = [*blueprint.warnings, *_on_type(staying, contents.config, storage.join(root, config))]
    return replace(blueprint, files=files, copies=copies, markers=markers, warnings=warnings)


def _on_type(staying: Mapping[str, Any], fitting: Mapping[str, Any], path: str) -> list[str]:
    old, new = (next(filter(None, map(one.get, DTYPE_KEYS)), None) for one in (staying, fitting))
    warning = (
        f"the weights are {new}, but {path} stays and says {old}, to which transformers casts them. Load them with "
        f"dtype={new!r}, or write them elsewhere"
    )
    return [warning] if old and new and old != new else []


def _describes(config: Mapping[str, Any], contents: Contents) -> bool:
    """Whether it fits the weights, but for the type that it states."""
    if contents.cast_to and "quantization_config" in config:
        return False
    if contents.model.has_table:
        return Model(config).params == contents.model.params
    untyped = dict.fromkeys(DTYPE_KEYS)
    return amended(config, **untyped) == amended(contents.config, **untyped)


def _require_whole(contents: Contents, layout: OnDisk, output: Output) -> None:
    shapes = dict(contents.model.shapes)
    for names in output.as_one:
        _require_equal(contents, names)
        for name in names[1:]:
            del shapes[name]
    layout.require_all(uncovered(shapes, _pieces(output)))


def _pieces(output: Output) -> Iterator[Piece]:
    return (piece for frame in output.files.values() for slot in frame.slots for piece in slot.entry.pieces)


def _require_equal(contents: Contents, names: Sequence[str]) -> None:
    forms = {(contents.model.shapes.get(name), contents.dtypes.get(name)) for name in names}
    held = renamed((one for one in contents.held if one.pieces[0].name in names), names[0])
    shape = forms.pop()[0]
    if forms or shape is None or Source({names[0]: shape}, held).check_replicas(Limits()):
        raise LayoutError(
            f"the layout fuses these into one tensor, but they are not all there and equal: {listing(names)}. "
            "Averaging them would change the adapter; fold it into its base with --merge-adapter instead"
        )


def _tp_keeping_blocks(contents: Contents, layout: OnDisk) -> list[int]:
    model, working = contents.model, []
    for tp in layout.sizes(model).get("tp", ()):
        other = replace(layout, tp=tp)  # type: ignore[call-arg]
        try:
            other.check(model)
            for rank in (rank for rank in other.ranks(model) if rank.tp < 2):
                for tensor in other.tensors(model, rank):
                    contents.entries(tensor)
        except LayoutError:
            continue
        working.append(tp)
    return working
