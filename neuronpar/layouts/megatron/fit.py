"""Whether Megatron can hold a model, and at which sizes."""

from __future__ import annotations

from collections.abc import Iterable
from math import isclose

from neuronpar import arithmetic
from neuronpar.arithmetic import choices, divisors
from neuronpar.errors import LayoutError
from neuronpar.layouts.megatron.cut import MegatronCutter
from neuronpar.layouts.megatron.options import SPLIT_BY_BRIDGE, MegatronOptions
from neuronpar.layouts.rules import undivided
from neuronpar.models import AnyRole, Model, Role
from neuronpar.models.roles import BY_HEADS

# Megatron has one switch for the biases of all of these, one for those of Q, K and V, and one for norms'.
_LINEAR = {
    Role.OUT, Role.GATE, Role.UP, Role.DOWN, Role.ROUTER, Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN,
}  # fmt: skip
_SHARED = {Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN}
_QKV = {Role.Q, Role.K, Role.V}
_POST_NORMS = {Role.POST_ATTENTION_NORM, Role.POST_MLP_NORM}
_PRE_NORMS = {Role.ATTENTION_NORM, Role.MLP_NORM}
_ALWAYS = {Role.ATTENTION_NORM, Role.OUT, Role.MLP_NORM, Role.FINAL_NORM}
_TOGETHER = (_QKV, {Role.Q_NORM, Role.K_NORM}, {Role.KV_DOWN, Role.KV_DOWN_NORM, Role.KV_UP})


def biased(model: Model) -> set[AnyRole]:
    """The usual roles that have a bias."""
    every = (param for sample in model.samples.values() for param in sample)
    found = {param.role for param in every if param.bias and isinstance(param.role, Role)}
    return {*found - {Role.MAMBA_CONV, Role.INDEX_K_NORM}}  # these have switches of their own


def _words(roles: Iterable[AnyRole]) -> str:
    return ", ".join(sorted(role.name.lower() for role in roles))


def inexpressible(model: Model) -> str | None:
    """What the model has that no known Megatron model does, in words."""
    roles, settings = model.roles, model.settings
    always = {Role.FINAL_NORM} if roles & {Role.DELTA_Q, Role.MAMBA_IN} else _ALWAYS
    required = always.union(*(group for group in _TOGETHER if group & roles))
    if roles >= _POST_NORMS and not roles & _PRE_NORMS:
        required -= _PRE_NORMS
    if (absent := required - roles) and not model.family.needs:  # such a family has roles of its own for them
        return f"its layers always have {_words(absent)} tensors"
    if Role.POST_MLP_NORM in roles and model.experts:
        return "it has no norm after the experts"
    has, wanted = biased(model), set[AnyRole]()
    if has & _LINEAR:
        wanted |= _LINEAR | _QKV | {Role.Q_GATE}
    if has & _QKV:
        wanted |= _QKV | {Role.Q_GATE}
    if "layer_norm" in model.family.traits:
        wanted |= {role for role in roles if isinstance(role, Role) and role.name.endswith("NORM")}
    if odd := (has ^ (wanted & roles)) or (has & _LINEAR and roles & _SHARED):
        keys = sorted({key for role in has | odd if isinstance(key := model.row(role).bias, str)})
        return (
            "it has biases on no linear layer, on Q, K and V alone, or on all of them and then no shared "
            f"experts, but this model has them on {_words(has) or 'nothing'}"
            + (f" ({settings.explain(*keys)})" if keys else "")
        )
    neutral = {
        "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
        "attention_multiplier": model.head_dim**-0.5,
    }  # fmt: skip
    changed = {
        key: value
        for key, value in neutral.items()
        if Role.MAMBA_IN not in roles  # Falcon-H1's multipliers are left to its provider
        if isinstance(settings[key], (int, float)) and not isclose(settings[key], value, rel_tol=1e-6)
    }
    if changed:
        works = ", ".join(f"{key}={value:.7g}" for key, value in changed.items())
        return f"it has no setting for {settings.explain(*changed)}; only {works} would work"
    return None


def sizes(layout: MegatronOptions, model: Model) -> dict[str, list[int]]:
    try:
        _check_roles(layout, model)
    except LayoutError:
        return {}
    found = {"tp": _working_tp(model), "pp": divisors(layout.layer_count(model))}
    return {**found, "ep": divisors(model.experts), "etp": _working_etp(model)} if model.experts else found


def _check_roles(layout: MegatronOptions, model: Model) -> None:
    model.require_table(layout.name)
    if problem := inexpressible(model):
        raise LayoutError(f"Megatron cannot express this {model.model_type} model: {problem}")
    MegatronCutter(layout, model)


def check(layout: MegatronOptions, model: Model) -> None:
    _check_roles(layout, model)
    if layout.spec == "local":
        _check_local_spec(layout, model)
    check_cuts(layout, model)
    if layout.split_layers and not _can_split(model):
        raise LayoutError(
            f"Megatron's hybrid model cannot split the layers of {model.model_type}; leave split_layers out"
        )
    if layout.vpp > 1 and layout.pp == 1:
        raise LayoutError(
            f"Megatron's virtual pipeline, vpp={layout.vpp}, needs pp of 2 or more; vpp can be 1"
        )
    layout.stages(model)
    if layout.format == "torch" and model.experts:
        _check_rank_folders(layout, model)


def _can_split(model: Model) -> bool:
    """It has no layer for latent attention without an indexer, and no norms after its layers."""
    unindexed = Role.KV_UP in model.roles and Role.INDEX_Q not in model.roles
    if model.family.needs:  # its layers are its own class's
        return model.model_type in SPLIT_BY_BRIDGE
    return not (unindexed or model.roles & {Role.MAMBA_IN, *_POST_NORMS})


def check_cuts(layout: MegatronOptions, model: Model) -> None:
    """Every tensor divides over the ranks that share it."""
    tp, etp, rows = layout.tp, layout.expert_tp, layout.vocab_rows(model)
    if problem := _tp_problem(model, tp):
        raise LayoutError(f"{problem}; tp can be {choices(_working_tp(model))}")
    if rows < model.vocab or rows % tp:
        raise LayoutError(
            f"padded_vocab_size={rows} must be at least vocab_size={model.vocab} and divide over tp={tp}; it "
            f"can be {arithmetic.padded_vocab(max(rows, model.vocab), tp, 1)}"
        )
    if not model.experts:
        if layout.ep > 1:
            raise LayoutError(f"ep={layout.ep} needs a model with experts; ep can be 1")
        return
    arithmetic.local_experts(model.experts, layout.ep, 0)
    if etp not in (works := _working_etp(model)):
        why = (
            undivided(model, etp, "etp", routed=True)
            or f"Megatron does not cut experts that have biases over etp={etp}"
        )
        raise LayoutError(f"{why}{'' if layout.etp else ' (as tp)'}; etp can be {choices(works)}")


def _check_local_spec(layout: MegatronOptions, model: Model) -> None:
    lacks = {
        "latent attention": Role.KV_UP in model.roles,
        "norms after attention or the MLP": bool(_POST_NORMS & model.roles),
        "delta nets": Role.DELTA_Q in model.roles,
        "Mamba layers": Role.MAMBA_IN in model.roles,
        "zero-centered norms": "unit_offset_norm" in model.family.traits,
    }
    if missing := [what for what, needed in lacks.items() if needed]:
        raise LayoutError(
            f"the local spec cannot build {model.model_type}'s {' or '.join(missing)}; spec can be te"
        )
    if layout.grouped and model.experts:
        raise LayoutError(
            "grouped_gemm with the local spec means the old grouped GEMM, which Megatron 0.17 removed; use "
            "spec te, or sequential experts"
        )


def _check_rank_folders(layout: MegatronOptions, model: Model) -> None:
    """Their names leave out the ETP rank, and Megatron saves from `etp * ep` ranks of each stage."""
    tp, etp, ep = layout.tp, layout.expert_tp, layout.ep
    if tp % etp or etp * ep % tp:
        lost = (
            "ranks would overwrite one another's experts" if tp % etp else "some TP ranks would save nothing"
        )
        works = [size for size in _working_etp(model) if tp % size == 0 and size * ep % tp == 0]
        raise LayoutError(
            f"in the format torch with tp={tp}, ep={ep} and etp={etp}, {lost}; etp can be {choices(works)}, "
            "or use the format torch_dist"
        )


def _working_tp(model: Model) -> list[int]:
    return [tp for tp in divisors(model.heads) if not _tp_problem(model, tp)]


def _working_etp(model: Model) -> list[int]:
    sizes = [1] if Role.EXPERT_UP in biased(model) else divisors(model.settings.size("moe_intermediate_size"))
    return [etp for etp in sizes if not undivided(model, etp, routed=True)]


def _tp_problem(model: Model, tp: int) -> str | None:
    if problem := undivided(model, tp, routed=False):
        return problem
    if Role.MAMBA_IN in model.roles and model.settings.size("mamba_n_groups") % tp:
        return f"{model.settings.explain('mamba_n_groups')} does not divide over tp={tp}"
    if tp > 1 and not model.roles & {*BY_HEADS, Role.DELTA_Q, Role.MAMBA_IN}:
        return f"Megatron does not cut the attention of {model.model_type} over tp={tp}"
    layers = map(model.kinds.index, dict.fromkeys(model.kinds)) if Role.K in model.roles else ()
    return next(filter(None, (_qkv_problem(model, layer, tp) for layer in layers)), None)


def _qkv_problem(model: Model, layer: int, tp: int) -> str | None:
    groups, width, v_width = map(
        model.settings_in(layer).size, ("num_key_value_heads", "head_dim", "v_head_dim")
    )
    if groups % tp and tp % groups:
        return f"{groups} KV heads (num_key_value_heads) neither divide over tp={tp} nor divide it"
    if groups < tp and width != v_width:
        return f"{groups} KV heads (num_key_value_heads) with values of another width cannot be shared by tp={tp}"
    rows = (1 + (Role.Q_GATE in model.roles)) * model.heads * width + groups * (width + v_width)
    return f"the {rows} rows of the fused Q, K and V do not divide over tp={tp}" if rows % tp else None
