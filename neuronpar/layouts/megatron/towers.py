"""The towers of multimodal models, where Megatron-Bridge has them. Their tensors are extras of the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from neuronpar.errors import LayoutError, listing
from neuronpar.layouts.megatron.weight import Weight, in_place
from neuronpar.models import Model, Spelling
from neuronpar.models.config import has_null_towers
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.settings import Settings
from neuronpar.plan import Piece, Shape, whole
from neuronpar.plan.compose import in_turns, rows, transpose

LANGUAGE = "language_model."
_REBUILT = "vision_model."
_NESTED = Spelling("model.language_model.", "")


class _Form(NamedTuple):
    """`prefixes` has, for each of Megatron's, those that transformers has used. The first is today's on disk."""

    spelling: Spelling  # of the language model
    prefixes: Mapping[str, tuple[str, ...]]
    optional: bool = False  # whether a model may have only some of them


_QWEN3 = _Form(_NESTED, {_REBUILT: ("model.visual.", "visual.")})
_FORMS = {
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen4_exp": _QWEN3,
    "gemma4": _Form(
        _NESTED,
        {one: ("model." + one,) for one in ("vision_tower.", "embed_vision.", "audio_tower.", "embed_audio.")},
        optional=True,
    ),
    "qwen2_5_vl": _Form(Spelling("model.", ""), {"visual.": ("visual.", "model.visual.")}),
    "gemma3": _Form(
        Spelling(LANGUAGE + "model.", LANGUAGE),
        {
            "vision_tower.": (
                "vision_tower.", "vision_tower.vision_model.", "model.vision_tower.",
                "model.vision_tower.vision_model.",
            ),
            "multi_modal_projector.": ("multi_modal_projector.", "model.multi_modal_projector."),
        },
    ),
}  # fmt: skip
# In a tower that keeps transformers' modules, the names that differ. The second is transposed too.
_RENAMED = {
    "mm_soft_emb_norm.weight": "mm_soft_embed_norm.weight",
    "mm_input_projection_weight": "proj.weight",
}
_TRANSPOSED = "mm_input_projection_weight"


class Part(NamedTuple):
    """A weight under a prefix. With a `depth`, that many are stacked."""

    prefix: str
    weight: Weight
    depth: int = 0


class Tower(NamedTuple):
    parts: Sequence[Part]
    prefixes: Mapping[str, str]  # transformers', by Megatron's
    shapes: Mapping[str, Shape]  # of its logical tensors


def spelling(model: Model) -> Spelling:
    """Of the language model, as transformers saves it."""
    form = _form(model)
    return form.spelling._replace(endings=model.usual_spelling.endings) if form else model.usual_spelling


def among_extras(model: Model) -> Tower | None:
    if not (form := _form(model)) or has_null_towers(model.config):
        return None
    prefixes = {}
    for theirs, known in form.prefixes.items():
        used = [prefix for prefix in known if any(name.startswith(prefix) for name in model.extras)]
        if not used and not form.optional:
            raise LayoutError(
                f"Megatron-Bridge's model needs the tensors under {known[0]}, which are missing"
            )
        prefixes[theirs] = max(used or known, key=len)
    own = {n: shape for n, shape in model.extras.items() if n.startswith(tuple(prefixes.values()))}
    tower = _tower(model, prefixes, own)
    if odd := sorted({name for name, _ in own.items() ^ tower.shapes.items()}):
        raise LayoutError(
            f"the tower is not the one that the vision_config describes: they differ in {listing(odd, 4)}"
        )
    return tower


def stored(model: Model, found: Mapping[str, Shape], recorded: object) -> Tower | None:
    """The one that Megatron's tensors of these shapes make. `recorded` are its `prefixes`, if they were kept."""
    form = _form(model)
    if not form or not any(name.startswith(tuple(form.prefixes)) for name in found):
        return None
    told = recorded if isinstance(recorded, Mapping) else {}
    prefixes = {
        theirs: told[theirs] if told.get(theirs) in known else known[0]
        for theirs, known in form.prefixes.items()
    }
    original, shapes = {new: old for old, new in _RENAMED.items()}, {}
    for theirs, ours in prefixes.items():
        for name in (name for name in found if name.startswith(theirs)):
            own = original.get(rest := name.removeprefix(theirs), rest)
            shapes[ours + own] = found[name][::-1] if own == _TRANSPOSED else found[name]
    return _tower(model, prefixes, shapes)


def _form(model: Model) -> _Form | None:
    return _FORMS.get(str(model.config.get("model_type"))) if model.multimodal else None


def _tower(model: Model, prefixes: Mapping[str, str], shapes: Mapping[str, Shape]) -> Tower:
    if _REBUILT in prefixes:
        rebuilt = _Rebuilt(model.config, prefixes[_REBUILT])
        return Tower(list(rebuilt.parts()), prefixes, rebuilt.shapes)
    parts = [
        Part(theirs, _kept(name, shape, name.removeprefix(ours)))
        for theirs, ours in prefixes.items()
        for name, shape in shapes.items()
        if name.startswith(ours)
    ]
    return Tower(parts, prefixes, shapes)


def _kept(name: str, shape: Shape, within: str) -> Weight:
    tensor = whole(name, shape, _RENAMED.get(within, within))
    return Weight(transpose(tensor) if within == _TRANSPOSED else tensor, None, in_place)


class _Rebuilt:
    """Qwen3-VL's tower, which Megatron-Bridge builds from Megatron's own layers."""

    def __init__(self, config: Mapping[str, Any], prefix: str) -> None:
        stated = config.get("vision_config")
        defaults = defaults_of(f"{config['model_type']}_vision")
        self._settings = Settings(stated if isinstance(stated, Mapping) else {}, {}, defaults)
        self._deep = "deepstack_visual_indexes" in defaults and self._settings["deepstack_visual_indexes"]
        self._prefix = prefix
        self.shapes: dict[str, Shape] = {}

    def parts(self) -> Iterator[Part]:
        size = self._settings.size
        hidden, inner, patch = size("hidden_size"), size("intermediate_size"), size("patch_size")
        kernel = (hidden, size("in_channels"), size("temporal_patch_size"), patch, patch)
        yield from self._module("", "", 0, "patch_embed.proj.", "patch_embed.proj.", kernel)
        yield self._part(
            "", "", 0, "pos_embed.weight", "pos_embed.weight", (size("num_position_embeddings"), hidden)
        )
        block = "decoder.layers.", "blocks.{}.", size("depth")
        yield from self._module(*block, "self_attention.linear_qkv.layer_norm_", "norm1.", (hidden,))
        yield from self._module(*block, "self_attention.linear_qkv.", "attn.qkv.", (3 * hidden, hidden), 0)
        yield from self._module(*block, "self_attention.linear_proj.", "attn.proj.", (hidden, hidden), 1)
        yield from self._module(*block, "mlp.linear_fc1.layer_norm_", "norm2.", (hidden,))
        yield from self._module(*block, "mlp.linear_fc1.", "mlp.linear_fc1.", (inner, hidden), 0)
        yield from self._module(*block, "mlp.linear_fc2.", "mlp.linear_fc2.", (hidden, inner), 1)
        merged = hidden * size("spatial_merge_size") ** 2
        mergers = [(("merger.", "merger.", 0), hidden)]
        if self._deep:
            mergers.append(
                (("decoder.deepstack_merger_list.", "deepstack_merger_list.{}.", len(self._deep)), merged)
            )
        for merger, normed in mergers:
            yield from self._module(*merger, "patch_norm.", "norm.", (normed,))
            yield from self._module(*merger, "linear_fc1.", "linear_fc1.", (merged, merged), 0)
            yield from self._module(
                *merger, "linear_fc2.", "linear_fc2.", (size("out_hidden_size"), merged), 1
            )

    def _module(
        self, theirs: str, ours: str, count: int, key: str, name: str, shape: Shape, axis: int | None = None
    ) -> Iterator[Part]:
        yield self._part(theirs, ours, count, key + "weight", name + "weight", shape, axis)
        yield self._part(
            theirs, ours, count, key + "bias", name + "bias", shape[:1], 0 if axis == 0 else None
        )

    def _part(
        self, theirs: str, ours: str, count: int, key: str, name: str, shape: Shape, axis: int | None = None
    ) -> Part:
        """`theirs` goes in front of Megatron's `key`, and `ours`, with the number, in front of transformers' `name`."""
        pattern = self._prefix + ours + name
        self.shapes.update((pattern.format(number), shape) for number in range(count or 1))
        tensor = whole(pattern, shape, key)
        if name.startswith("attn.qkv."):
            thirds = [rows(tensor, i * shape[0] // 3, shape[0] // 3) for i in range(3)]
            tensor = in_turns(key, thirds, self._settings.size("num_heads"))

        def locate(pieces: Sequence[Piece], layer: int | None, expert: int | None) -> list[Piece]:
            return [piece._replace(name=pattern.format(layer)) for piece in pieces]

        return Part(_REBUILT + theirs, Weight(tensor, axis, locate), count)
