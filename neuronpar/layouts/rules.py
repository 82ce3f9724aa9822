"""Placing a model's tensors by their roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from neuronpar.arithmetic import block
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Layout, Rank
from neuronpar.models import AnyRole, Custom, Model, Param
from neuronpar.models.params import LayerKind
from neuronpar.models.roles import BY_HEADS, BY_TOKENS
from neuronpar.plan import Tensor
from neuronpar.plan.compose import concat, stretch

# From a name and the logical tensors that a rule has taken, makes what a rank stores.
Arrange = Callable[[str, Sequence[Param], Rank], Tensor]


class Rule(NamedTuple):
    """A stored tensor, named as within its layer. It takes the weights of `roles`, or their biases."""

    name: str
    roles: tuple[AnyRole, ...]
    arrange: Arrange
    bias: bool = False


def module(name: str, roles: tuple[AnyRole, ...], arrange: Arrange) -> list[Rule]:
    """The rule for a weight and, if `name` has `{}` for "weight" or "bias", that for its bias."""
    rules = [
        Rule(name.format("weight"), roles, arrange),
        Rule(name.format("bias"), roles, arrange, bias=True),
    ]
    return rules if "{}" in name else rules[:1]


class Placed(NamedTuple):
    """A rule, and what it took: of the first layer of a kind, and of its first expert."""

    rule: Rule
    params: Sequence[Param]

    def tensor(self, model: Model, rank: Rank, prefix: str = "", layer: int | None = None) -> Tensor:
        params = model.alike(self.params, layer, self.params[0].expert)
        return self.rule.arrange(prefix + self.rule.name, params, rank)


def place(
    layout: Layout, model: Model, rules: Iterable[Rule], arrange: Arrange
) -> dict[str | LayerKind, list[Placed]]:
    """What the rules take "first", in each kind of layer and "last", in their order.

    Custom roles that have a name for the layout follow, made by `arrange`. Every tensor of the table is taken
    once, under a name of its own, or else the model is refused.
    """
    model.require_table(layout.name)
    rules = list(rules)
    for role in dict.fromkeys(role for row in model.family.rows for role in row.roles):
        if isinstance(role, Custom) and layout.name in role.names:
            rules += module(role.names[layout.name], (role,), arrange)
    sites: dict[str | LayerKind, list[Placed]] = {}
    untaken: list[Param] = []
    for site, sample in model.samples.items():
        left = {(param.role, param.bias): param for param in sample}
        sites[site] = []
        for rule in rules:
            if taken := [left.pop((role, rule.bias)) for role in rule.roles if (role, rule.bias) in left]:
                sites[site].append(Placed(rule, taken))
        untaken += left.values()
    if untaken:
        roles = sorted({f"{one.role.name.lower()}{' bias' if one.bias else ''}" for one in untaken})
        raise LayoutError(
            f"the {layout.name} layout has no place for the {', '.join(roles)} tensors of {model.model_type}, "
            f"such as {untaken[0].name}"
        )
    for site, placed in sites.items():
        together = [*sites["first"], *placed] if site == "last" else placed
        layout.require_distinct(one.rule.name for one in together)
    return sites


def joined(name: str, runs: Iterable[tuple[Param, range]], axis: int = 0) -> Tensor:
    """The runs one after another along `axis`, each whole on the other axes."""
    return concat(name, [stretch(param.name, param.shape, axis, run) for param, run in runs], axis)


def blocks(sections: Iterable[int], parts: int, rank: int) -> Iterator[range]:
    """A rank's block of each section of an axis."""
    start = 0
    for size in sections:
        own = block(size, parts, rank)
        yield range(start + own.start, start + own.stop)
        start += size


def share(name: str, params: Sequence[Param], parts: int, rank: int) -> Tensor:
    """One rank's part of each of `params`, joined. Tensors that are never cut come whole."""
    axis = params[0].axis
    if axis is None:
        return joined(name, [(param, range(param.shape[0])) for param in params])
    return joined(name, [(p, run) for p in params for run in blocks(p.form.sections, parts, rank)], axis)


def undivided(model: Model, size: int, option: str = "tp", routed: bool | None = None) -> str | None:
    """What does not divide over `size` ranks, if anything, among the routed experts, the rest, or both.

    The KV heads and the vocabulary are the layout's own concern.
    """
    if not routed and model.roles & BY_HEADS and model.heads % size:
        return f"{model.heads} attention heads (num_attention_heads) do not divide over {option}={size}"
    for param in (param for sample in model.samples.values() for param in sample):
        sizes, _, cut, sections = param.form
        if not cut or param.role in BY_HEADS | BY_TOKENS or routed not in (None, param.expert is not None):
            continue
        if any(section % (size * model.settings.size(cut.unit)) for section in sections):
            settings = model.settings.explain(*(cut.sections or [sizes[cut.axis]]), cut.unit)
            return f"{settings or param.name} does not divide over {option}={size}"
    return None
