"""torchtitan's own models: their names, their fused tensors and their order of rotary rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from neuronpar import dtypes
from neuronpar.errors import LayoutError, listing
from neuronpar.layouts import rotary, wrappers
from neuronpar.layouts.base import Layout, Rank
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.in_memory import truly_typed
from neuronpar.layouts.room import require_room
from neuronpar.layouts.rules import Rule, module, place
from neuronpar.models import Model, Param, Role
from neuronpar.plan import Entry, Tensor, whole
from neuronpar.plan.chunked import Stored
from neuronpar.plan.compose import box, stack

TRAINER = "torchtitan"
Release = Literal["torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4"]


class _Form(NamedTuple):
    """What differs between releases. With `fused`, Q, K and V are one tensor, and so are gate and up."""

    head: str
    qkv: str
    kv_up: str
    moe: str
    experts: tuple[str, ...]  # gate, up and down
    bias: str
    fused: bool = False


_FORMS: dict[str, _Form] = {
    "torchtitan-0.2": _Form(
        "output", "", "wkv_b", "moe", ("experts.w1", "experts.w3", "experts.w2"), "expert_bias"
    ),
    "torchtitan-0.3": _Form(
        "lm_head", "qkv_linear.", "wkv_b", "moe",
        tuple(f"routed_experts.inner_experts.{name}" for name in ("w1_EFD", "w3_EFD", "w2_EDF")), "expert_bias_E",
    ),
    "torchtitan-0.4": _Form(
        "lm_head", "qkv_linear.", "inner_attention.wkv_b", "feed_forward",
        ("routed_experts.w13.weight", "routed_experts.w2.weight"), "expert_bias_E", fused=True,
    ),
}  # fmt: skip
# The model types that it has classes for, and whether those pair neighbouring rows of Q and K where transformers
# pairs the halves of a head.
_REORDERED = {"llama": True, "qwen3": False, "qwen3_moe": False, "deepseek_v3": False}
_EMBEDDING = "tok_embeddings.weight"
_ALIKE = {
    "tok_embeddings": Role.EMBEDDING,
    "norm": Role.FINAL_NORM,
    "attention_norm": Role.ATTENTION_NORM,
    "ffn_norm": Role.MLP_NORM,
    "attention.wo": Role.OUT,
    "attention.k_norm": Role.K_NORM,
    "attention.wq": Role.LATENT_Q,
    "attention.wq_a": Role.Q_DOWN,
    "attention.wq_b": Role.Q_UP,
    "attention.wkv_a": Role.KV_DOWN,
    "attention.kv_norm": Role.KV_DOWN_NORM,
}
_DERIVED = re.compile(r"(.*\.)?(freqs_cis|rope_cache|tokens_per_expert(_E)?)")


def release_of(stored: Collection[str]) -> Release | None:
    """The release whose names these are, if any."""
    text = re.sub(wrappers.ANYWHERE, "", "\n".join(stored))
    if _EMBEDDING not in text.split("\n") or not re.search(r"^layers\.\d+\.attention\.wo\.", text, re.M):
        return None
    if ".w13." in text:
        return "torchtitan-0.4"
    return "torchtitan-0.3" if re.search(r"^lm_head\.|\.qkv_linear\.", text, re.M) else "torchtitan-0.2"


def tensors(layout: Layout, model: Model, release: str) -> list[Tensor]:
    """The model's whole state dict."""
    _require_known(model)
    if model.extras:
        raise LayoutError(
            f"torchtitan's model has no place for {listing(model.extras, 4)}; leave them out with --drop"
        )
    form, rank = _FORMS[release], Rank()
    placed = place(layout, model, _rules(model, form), _as_it_is)
    found = [one.tensor(model, rank) for one in placed["first"]]
    for layer, kind in enumerate(model.kinds):
        found += [one.tensor(model, rank, f"layers.{layer}.", layer) for one in placed[kind]]
    found += [one.tensor(model, rank) for one in placed["last"]]
    if model.tied_head:
        found.append(_as_it_is(f"{form.head}.weight", [model.embedding], rank))
    return found


def zero_biases(model: Model, release: str) -> list[Entry]:
    """torchtitan may balance any router with a bias, which it then expects to load. These are all padding."""
    norm = model.find(Role.FINAL_NORM)
    assert norm
    zeros = box(norm.name, norm.shape, (model.experts,))
    return [Entry(name, dtypes.FLOAT32, zeros.shape, zeros.pieces) for name in _own_biases(model, release)]


def contents(
    layout: Layout, release: str, stored: Mapping[str, Stored], where: Place, hints: Hints
) -> Contents:
    found, notes = wrappers.unwrapped(stored)
    require_room(hints.config, (one.shape for one in found.values()), where.root)
    model = Model(hints.config, with_head=True)
    model.require_table("reading torchtitan's names", where.root)
    binder, biases = Binder(model, layout), [name for name in _own_biases(model, release) if name in found]
    binder.left_out.update((name, "the model recomputes it") for name in found if _DERIVED.fullmatch(name))
    binder.left_out.update(dict.fromkeys(biases, f"{model.model_type} has no bias in its routers"))
    binder.bind(tensors(layout, model, release), {n: v for n, v in found.items() if n not in binder.left_out})
    notes.append(
        "torchtitan saves no head counts or rotary settings, so the config's are taken to be the run's"
    )
    warning = (
        f"torchtitan balanced the experts with {listing(biases, 2)}, which {model.model_type} has no place for. Its "
        "own export leaves them out too; unless they are zero, tokens may go to other experts than in training"
    )
    return truly_typed(binder.finish()).said(notes=notes, warnings=[warning] if biases else [])


def _require_known(model: Model) -> None:
    model.require_table("torchtitan")
    if model.model_type not in _REORDERED or model.multimodal:
        raise LayoutError(
            f"torchtitan's names are known for {', '.join(_REORDERED)}, and the config is of "
            f"{model.config.get('model_type')}. For its other models, use torchtitan's own conversion scripts"
        )
    if Role.KV_UP in model.roles and not model.settings["rope_interleave"]:
        raise LayoutError(
            "torchtitan pairs neighbouring rotary rows, but the config has rope_interleave=false"
        )


def _own_biases(model: Model, release: str) -> list[str]:
    form = _FORMS[release]
    layers = () if Role.ROUTER_CORRECTION in model.roles else sorted(model.sparse_layers)
    return [f"layers.{layer}.{form.moe}.{form.bias}" for layer in layers]


def _rules(model: Model, form: _Form) -> Iterator[Rule]:
    alike = [
        *_ALIKE.items(),
        (form.head, Role.HEAD),
        ("attention.q_norm", Role.Q_NORM),
        ("attention.q_norm", Role.Q_DOWN_NORM),
        (f"attention.{form.kv_up}", Role.KV_UP),
        (f"{form.moe}.router.gate", Role.ROUTER),
    ]
    for name, role in alike:
        yield from module(name + ".{}", (role,), _as_it_is)
    yield Rule(f"{form.moe}.{form.bias}", (Role.ROUTER_CORRECTION,), _as_it_is)

    for name, roles in _grouped(form, "wqkv", wq=Role.Q, wk=Role.K, wv=Role.V):
        yield from module(
            f"attention.{form.qkv}{name}.{{}}",
            roles,
            partial(rotary.by_heads, model, _REORDERED[model.model_type]),
        )

    for prefix, (gate, up, down) in (
        ("feed_forward", (Role.GATE, Role.UP, Role.DOWN)),
        (f"{form.moe}.shared_experts", (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)),
    ):
        for name, roles in _grouped(form, "w13", w1=gate, w3=up):
            yield from module(f"{prefix}.{name}.{{}}", roles, _as_it_is)
        yield from module(f"{prefix}.w2.{{}}", (down,), _as_it_is)

    gate_up = (Role.EXPERT_GATE, Role.EXPERT_UP)
    each = [gate_up] if form.fused else [(role,) for role in gate_up]
    for name, roles in zip(form.experts, [*each, (Role.EXPERT_DOWN,)], strict=True):
        yield Rule(f"{form.moe}.{name}", roles, partial(_by_experts, model))


def _grouped(form: _Form, together: str, **apart: Role) -> list[tuple[str, tuple[Role, ...]]]:
    if form.fused:
        return [(together, tuple(apart.values()))]
    return [(name, (role,)) for name, role in apart.items()]


def _as_it_is(name: str, params: Sequence[Param], rank: Rank) -> Tensor:
    """One tensor, or several on a new first axis."""
    parts = [whole(param.name, param.shape, name) for param in params]
    return stack(name, parts) if parts[1:] else parts[0]


def _by_experts(model: Model, name: str, params: Sequence[Param], rank: Rank) -> Tensor:
    each = (model.alike(params, params[0].layer, expert) for expert in range(model.experts))
    return stack(name, [_as_it_is(name, own, rank) for own in each])
