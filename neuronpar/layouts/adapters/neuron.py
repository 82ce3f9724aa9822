"""An adapter's Neuron shards. They come with no model config, so their metadata alone gives the cut."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from neuronpar.arithmetic import block, kv_slots
from neuronpar.errors import CheckpointError, LayoutError, listing, plain
from neuronpar.formats import jsonfile, storage
from neuronpar.layouts.adapters import peft
from neuronpar.layouts.adapters.peft import PREFIX, Adapter
from neuronpar.layouts.base import Output, Place, Rank, Typing
from neuronpar.layouts.neuron import Neuron, folder, metadata, writer
from neuronpar.layouts.neuron.cut import Cutter
from neuronpar.layouts.neuron.reader import Shards
from neuronpar.models import Model
from neuronpar.plan import Frame, Held, Piece, Shape, Tensor, whole

SHARDS = folder.ADAPTER_SHARDS
DEFAULT = "adapter_default"
_FACTOR = re.compile(
    r"(?P<parent>.+)\.(?P<module>[^.]+)\.(?P<factor>lora_[AB])\.weight(?:_(?P<parts>q|k|v|qkv))?"
)
# A logical tensor, its whole size on the axis that is cut, and a run of that axis.
_Run = tuple[str, int, range]


class AdapterShards:
    name = "Neuron adapter"

    @staticmethod
    def locate(path: str) -> Place | None:
        """The default adapter, or else the first."""
        return next(iter(AdapterShards.every(path).values()), None)

    @staticmethod
    def every(path: str) -> dict[str, Place]:
        """Each adapter at or just below `path`, by name."""
        for inner in (folder.MODEL, SHARDS):
            path = storage.parent(path) if storage.basename(path) == inner else path
        names = storage.listdir(path) if storage.is_dir(path) else []
        roots = [
            storage.join(path, name)
            for name in sorted(names, key=DEFAULT.__ne__)
            if name.startswith("adapter_")
        ]
        places = {}
        for root in [path] if SHARDS in names else roots:
            if storage.is_dir(files := storage.join(root, SHARDS, folder.MODEL)):
                name = storage.basename(root).removeprefix("adapter_") if root != path else "default"
                places[name] = Place(root, files)
        return places

    @staticmethod
    def read(place: Place) -> Adapter:
        config = peft.read_config(place.root)
        shards = Shards(place)
        if not shards.stages:
            raise CheckpointError(
                f"{shards.tag} lacks {folder.metadata_name(0)}.json, which says how an adapter is cut"
            )
        shapes: dict[str, Shape] = {}
        held = []
        for file, views in zip(shards.files, shards.views, strict=True):
            for name, view in views.items():
                for pieces in _readings(
                    name, view.shape, shards.stages[file.rank.pp], shards.tp, file.rank.tp, shapes
                ):
                    held.append(Held(f"{name} in {file.name}", view, pieces))
        xser = any(name.endswith(".tensors") for name in storage.listdir(place.weights))
        return Adapter(config, Neuron(tp=shards.tp, pp=shards.pp, xser=xser), shapes, held, shards.left_out)


def _readings(
    name: str, shape: Shape, stage: metadata.Stage, tp: int, rank: int, shapes: dict[str, Shape]
) -> list[Sequence[Piece]]:
    """The pieces of a stored tensor: one list, or for a fused layer's lora_A one for each of its parts.

    Adds the shapes of the logical tensors to `shapes`.
    """
    try:
        axis, readings = _runs(name, shape, stage, tp, rank)
    except (ArithmeticError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the adapter's metadata for {plain(name)} is malformed: {error!r}") from error
    result: list[Sequence[Piece]] = []
    for runs in readings:
        pieces, position = [], 0
        for logical, size, run in runs:
            (piece,) = whole(logical, _put(shape, axis, len(run))).pieces
            pieces.append(
                piece._replace(offset=_put(piece.offset, axis, run.start), at=_put(piece.at, axis, position))
            )
            position += len(run)
            if shapes.setdefault(logical, _put(shape, axis, size)) != _put(shape, axis, size):
                raise CheckpointError(f"the ranks' parts of {plain(name)} differ in shape")
        if shape and position != shape[axis]:
            raise CheckpointError(
                f"{plain(name)} has the shape {list(shape)}, but the metadata gives it {position} on axis {axis}"
            )
        result.append(pieces)
    return result


def _put(values: Shape, axis: int, value: int) -> Shape:
    return tuple(value if i == axis else old for i, old in enumerate(values))


def _runs(name: str, shape: Shape, stage: metadata.Stage, tp: int, rank: int) -> tuple[int, list[list[_Run]]]:
    for kind, spec in _specs_over(name, stage):
        fused = spec["gqa_qkv_projection_name" if kind == metadata.GROUPED_SPEC else "fused_linear_name"]
        match = _FACTOR.fullmatch(name)
        if match is None or match["module"] not in (fused, spec.get("output_projection_name")):
            if f".{fused}." in name or f".{spec.get('output_projection_name')}.base_layer." in name:
                raise CheckpointError(
                    f"{plain(name)} belongs to a fused layer, where only lora_A and lora_B can be separated"
                )
            continue
        if kind == metadata.GROUPED_SPEC:
            parts = _grouped_runs(spec, tp, rank)
        else:
            sizes = zip(spec["linear_names"], map(int, spec["original_dims"]), strict=True)
            parts = {str(part): (size, [block(size, tp, rank)]) for part, size in sizes}
        names = {part: f"{match['parent']}.{part}.{match['factor']}.weight" for part in parts}
        if match["module"] != fused:  # the output projection, whose input follows the query heads
            size, runs = parts[spec["query_projection_name"]]
            if match["factor"] == "lora_A":
                return 1, [[(name, size, run) for run in runs]]
        elif match["factor"] == "lora_A":
            return 0, [[(logical, shape[0], range(shape[0]))] for logical in names.values()]
        else:
            held = [part for i, part in enumerate(parts) if not match["parts"] or "qkv"[i] in match["parts"]]
            return 0, [[(names[part], parts[part][0], run) for part in held for run in parts[part][1]]]
    if stage.heads and not stage.specs:
        raise CheckpointError(
            "adapters from optimum-neuron 0.1 and earlier are not supported with copied KV heads"
        )
    axis = stage.axes.get(name)
    if axis is None:
        return 0, [[(name, shape[0] if shape else 0, range(shape[0] if shape else 0))]]
    return range(len(shape))[axis], [[(name, shape[axis] * tp, block(shape[axis] * tp, tp, rank))]]


def _specs_over(name: str, stage: metadata.Stage) -> Iterator[tuple[str, Mapping[str, Any]]]:
    while name := name.rpartition(".")[0]:
        yield from stage.specs.get(name, ())


def _grouped_runs(spec: Mapping[str, Any], tp: int, rank: int) -> dict[str, tuple[int, list[range]]]:
    """For Q, K and V: the number of rows, and this rank's runs of them."""
    heads, kv_heads, copies = (
        int(spec[key]) for key in ("num_attention_heads", "num_key_value_heads", "kv_size_multiplier")
    )
    size = int(spec["q_output_size_per_partition"]) * tp // heads
    if not 0 < kv_heads * copies <= heads <= 1 << 16:
        raise ValueError(f"{heads} heads and {copies} copies of {kv_heads} KV heads")
    slots = [kv_slots(heads, kv_heads, copies)[i] for i in block(kv_heads * copies, tp, rank)]
    queries = [range(slot.query_heads.start * size, slot.query_heads.stop * size) for slot in slots]
    keys = [range(slot.kv_head * size, (slot.kv_head + 1) * size) for slot in slots]
    return {
        spec["query_projection_name"]: (heads * size, queries),
        spec["key_projection_name"]: (kv_heads * size, keys),
        spec["value_projection_name"]: (kv_heads * size, keys),
    }


def output(
    layout: Neuron,
    base: Model,
    shapes: Mapping[str, Shape],
    typing: Typing,
    require_equal: Callable[[Sequence[str]], None],
) -> Output:
    """The shards of an adapter for `base`. `require_equal` is given the lora_A that must become one."""
    layout.check(base)
    if layout.format != "optimum" or layout.kv_order != "tiled" or layout.ep > 1:
        raise LayoutError(
            "only optimum-neuron loads adapter shards: they need format optimum and the tiled KV order"
        )
    cutter = Cutter(layout, base)
    tag = f"{DEFAULT}/{SHARDS}/"
    files: dict[str, Frame] = {}
    placed: dict[str, Shape] = {}
    for stage in range(layout.pp):
        layers = layout.layers(base, stage)
        tensors = cutter.stage(Rank(pp=stage), layers)
        described, stored = _adapted(metadata.describe(cutter, tensors, layers), tensors, shapes)
        files[f"{tag}{folder.metadata_name(stage)}.json"] = Frame(jsonfile.dumps(described))
        for rank in range(layout.tp):
            state = {}
            for name, shape in stored.items():
                readings = _readings(name, shape, metadata.parse(described), layout.tp, rank, placed)
                if rank == 0 and len(readings) > 1:
                    require_equal([pieces[0].name for pieces in readings])
                state[name] = typing(Tensor(name, shape, readings[0]))[0]
            files |= writer.rank_frames(layout, tag, Rank(rank, stage), state)
    if wrong := [name for name in {**shapes, **placed} if placed.get(name) != shapes.get(name)]:
        raise LayoutError(
            f"these tensors of the adapter do not fit the layers of its base model on Neuron: {listing(wrong)}. An "
            "adapter must adapt all parts of a fused layer or none, at one rank, and is sharded only if it is plain "
            "LoRA. Fold it into the base with --merge-adapter instead"
        )
    files[tag + folder.STARTED] = files[tag + folder.DONE] = Frame(b"1")
    return Output(files, [tag + folder.DONE])


def _adapted(
    base: Mapping[str, Any], tensors: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> tuple[dict[str, Any], dict[str, Shape]]:
    """A stage's metadata once the adapter is attached, and the shapes of one rank's adapter tensors."""
    parameters: dict[str, Any] = {}
    stored: dict[str, Shape] = {}
    adapted = set()
    for tensor in tensors:
        cut = base["parameters"].get(tensor.name)
        module, _, leaf = (PREFIX + tensor.name).rpartition(".")
        inputs = (
            shapes.get(f"{PREFIX}{piece.name.removesuffix('.weight')}.lora_A.weight")
            for piece in tensor.pieces
        )
        rank = next((shape[0] for shape in inputs if shape), None)
        if cut is None or rank is None or len(tensor.shape) != 2:
            if cut is not None:
                parameters[PREFIX + tensor.name] = cut
                stored |= {PREFIX + tensor.name: tensor.shape} if PREFIX + tensor.name in shapes else {}
            continue
        adapted.add(module)
        whole_copy = {"tensor_model_parallel": False}
        factor = {**cut, "partition_stride": 1} if cut["tensor_model_parallel"] else cut
        by_input = cut.get("partition_dim") == 1
        parameters[f"{module}.base_layer.{leaf}"] = cut
        parameters[f"{module}.lora_A.default.weight"] = factor if by_input else whole_copy
        parameters[f"{module}.lora_B.default.{leaf}"] = whole_copy if by_input else factor
        stored[f"{module}.lora_A.weight"] = (rank, tensor.shape[1])
        stored[f"{module}.lora_B.{leaf}"] = (tensor.shape[0], rank)
    modules = []
    for entry in base[metadata.SPECS]:
        name = PREFIX + entry["module_fully_qualified_name"]
        kind = "lora" if {f"{name}.qkv_proj", f"{name}.gate_up_proj"} & adapted else None
        specs = [[spec, {**fields, "peft_type": kind}] for spec, fields in entry["specs"]]
        modules.append({"module_fully_qualified_name": name, "specs": specs})
    return {"parameters": parameters, metadata.SPECS: modules}, stored
