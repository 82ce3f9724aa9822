"""The parameters that transformers and PEFT make of a model: their names in memory, and their order."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from neuronpar.errors import NoState, listing
from neuronpar.layouts import names, untabled, wrappers
from neuronpar.layouts.optimizer import numbering
from neuronpar.layouts.optimizer.adam import Grouped, Parameter, Saved
from neuronpar.layouts.training import names_in
from neuronpar.models import Model, Spelling
from neuronpar.models.renaming import matched, own_renamer
from neuronpar.models.roles import is_learned
from neuronpar.plan import Shape, Tensor, whole

_PEFT = "base_model.model."
_HEADS = ("score", "qa_outputs", "classifier")


def tensors(model: Model, fused: bool, tied: bool = True) -> list[Tensor]:
    """With `fused`, as transformers 5 holds them, and otherwise as 4 does."""
    if not model.has_table:
        return untabled.tensors(model, fused, tied)
    return names.stored(in_memory(model, fused), tied)


def in_memory(model: Model, fused: bool) -> Model:
    """In the spelling of the class that transformers builds for it."""
    body, head = (model.body, "") if model.causal and not model.multimodal else model.spelling[:2]
    return model.having(spelling=Spelling(body, head, fused and bool(model.family.fused_experts)))


def in_order(model: Model, fused: bool) -> list[Tensor] | None:
    """As `named_parameters` lists them, or None if that is not known."""
    if model.is_adapter:
        return _factors(model, fused)
    family = model.family
    moved = family.fused_order if fused and family.fused_order is not None else family.order
    if moved is None or model.multimodal:
        return None
    turns = iter(moved)
    roles = [next(turns) if role in moved else role for row in family.rows for role in row.roles]
    experts = min((index for index, role in enumerate(roles) if role.scope == "expert"), default=0)

    def place(tensor: Tensor) -> tuple[int, ...]:
        param = model.params[tensor.pieces[0].name]
        layer = {"first": -1, "last": model.layers}.get(param.role.scope, param.layer or 0)
        own = roles.index(param.role)
        return layer, own if param.expert is None else experts, param.expert or 0, own, param.bias

    every = tensors(model.having(extras={}), fused, tied=False)
    learned = (one for one in every if is_learned(model.params[one.pieces[0].name].role))
    heads = (f"{head}.{kind}" for head in _HEADS for kind in ("weight", "bias"))
    return [*sorted(learned, key=place), *(whole(n, model.extras[n]) for n in heads if n in model.extras)]


def possible_orders(model: Model) -> list[list[Tensor]]:
    """Those of transformers 5 and 4, as far as they are known."""
    return [order for fused in (True, False) if (order := in_order(model, fused))]


def _factors(adapter: Model, fused: bool) -> list[Tensor] | None:
    """A plain LoRA adapter's follow the weights of its base."""
    base = in_order(Model.from_config(adapter.base), fused) if adapter.base else None
    every = _factor_names(base or ())
    found = [whole(name, adapter.extras[name]) for name in every if name in adapter.extras]
    return found if len(found) == len(adapter.extras) else None


def _factor_names(order: Sequence[Tensor]) -> list[str]:
    modules = (tensor.name.removesuffix(".weight") for tensor in order)
    return [f"{_PEFT}{module}.lora_{factor}.weight" for module in modules for factor in "AB"]


def why_no_order(model: Model) -> str:
    if model.is_adapter and not model.base:
        return "an adapter's follows its base model's, whose config can be given with --config"
    if model.base and model.is_adapter:
        base = Model.from_config(model.base)
        if not (orders := possible_orders(base)):
            return why_no_order(base)
        others = model.extras.keys() - {name for order in orders for name in _factor_names(order)}
        return f"it is known only for the factors of linear layers, and the adapter has {listing(sorted(others), 4)}"
    if not model.config:
        return "there is no config.json to say which model this is; give one with --config"
    if model.multimodal:
        return "that of a multimodal model's towers is not known"
    return f"{model.model_type} has no table that gives it"


def by_names(
    model: Model, saved: Collection[str], where: str, own: Sequence[Tensor] = ()
) -> dict[str, Tensor]:
    """The tensor for each name that an optimizer was saved with. `own` are a trainer's, if it has other names."""
    plain_names = (wrappers.as_peft_saves if model.is_adapter else wrappers.unwrapped)({n: n for n in saved})[
        0
    ]
    lacking = list(plain_names)
    for known in [{tensor.name: tensor for tensor in own}] if own else _forms(model):
        for wanted in _without_prefixes(plain_names):
            found = matched(wanted, known)
            if len(found) == len(wanted):
                return {wanted[name]: known[theirs] for name, theirs in found.items()}
            lacking = min(lacking, [name for name in wanted if name not in found], key=len)
    if any(".lora_" in name for name in lacking):
        raise NoState(
            f"the optimizer in {where} trained LoRA factors, and those are folded in here. To resume, pass the PEFT "
            "model and its optimizer to load_into. Shards convert as an adapter if its adapter_config.json is "
            "beside them"
        )
    raise NoState(f"the optimizer in {where} has {listing(lacking, 4)}, which the model does not")


def _forms(model: Model) -> Iterator[dict[str, Tensor]]:
    """The tensors by name, as transformers 4 and 5 hold them, and then with the names that 5 changes on loading."""
    for fused, renamed in ((False, str), (True, str), (True, own_renamer(model.config))):
        yield {renamed(tensor.name): tensor for tensor in tensors(model, fused)}


def _without_prefixes(saved: dict[str, str]) -> Iterator[dict[str, str]]:
    """A trainer may keep the model as an attribute of a module of its own."""
    yield saved
    while len({name.partition(".")[0] for name in saved}) == 1 and all("." in name for name in saved):
        saved = {name.partition(".")[2]: original for name, original in saved.items()}
        yield saved


def named(model: Model, saved: Saved, where: str, own: Sequence[Tensor] = ()) -> Grouped | None:
    """The parameters of a state dict that has their names, or None."""
    every = [group.get("param_names", group["params"]) for group in saved.groups]
    for group, listed in zip(saved.groups, every, strict=True):
        if not isinstance(listed, (list, tuple)) or [*map(type, listed)] != [str] * len(group["params"]):
            return None
    states = [
        {name: saved.state.get(key, {}) for key, name in zip(group["params"], listed, strict=True)}
        for group, listed in zip(saved.groups, every, strict=True)
    ]
    if model.is_adapter:  # whose optimizer may have been given the frozen base too
        states = [{n: one for n, one in some.items() if one or wrappers.is_adapters(n)} for some in states]
    found = by_names(model, [name for some in states for name in some], where, own)
    return [
        (group, [Parameter(found[name], state) for name, state in some.items()])
        for group, some in zip(saved.groups, states, strict=True)
    ]


def grouped(
    model: Model,
    saved: Saved,
    where: str,
    shape_of: numbering.ShapeOf = numbering.moment_shape,
    take_unsorted: bool = False,
) -> Grouped:
    """The parameters of an optimizer over the library's own model, by their names or else by their order."""
    if (found := named(model, saved, where)) is not None:
        return found
    orders = possible_orders(model)
    if not orders:
        has_config = bool(
            model.base if model.is_adapter else model.config
        )  # or else giving one may be enough
        raise numbering.unsettled(where, why_no_order(model), has_config)
    if model.is_adapter and sum(map(bool, saved.state.values())) == len(orders[0]):
        # Its optimizer may have been given the frozen base too.
        groups = [{**one, "params": list(filter(saved.state.get, one["params"]))} for one in saved.groups]
        saved = saved._replace(groups=groups)
    own = set(names_in(orders[0]))
    others = [name for name in model.extras if name not in own and not name.endswith(model.family.unused)]
    shapes = [shape_of(saved, key) for group in saved.groups for key in group["params"]] if others else []
    first, last = (_by_shapes(side, shapes, where) for side in added(model, others))
    remark = f". That counts these tensors beside the model, which may be buffers: {listing(others, 4)}"
    orders = [[*first, *order, *last] for order in orders]
    return numbering.in_orders(saved, orders, where, shape_of, remark if others else "", take_unsorted)


def added(model: Model, extras: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    """What a subclass has before and after the class's parameters. torch lists a module's own before its parts'."""
    every = [whole(name, model.extras[name]) for name in extras]
    return [one for one in every if "." not in one.name], [one for one in every if "." in one.name]


def _by_shapes(tensors: Sequence[Tensor], shapes: Sequence[Shape | None], where: str) -> list[Tensor]:
    """In the order in which an optimizer has these `shapes`. A module's bias follows its weight."""
    place = {shape: index for index, shape in enumerate(shapes)}
    for shape in place:
        alike = [one.name for one in tensors if one.shape == shape]
        if len({name.removesuffix(".weight").removesuffix(".bias") for name in alike}) > 1:
            cause = f"transformers' class does not have {listing(alike, 4)}, and their shapes do not tell them apart"
            raise numbering.unsettled(where, cause)
    return sorted(tensors, key=lambda one: (place.get(one.shape, len(shapes)), one.name.endswith(".bias")))
