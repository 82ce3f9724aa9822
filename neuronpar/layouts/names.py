"""A table's tensors under the names that a Hugging Face checkpoint gives them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from neuronpar.layouts.share import Share
from neuronpar.models import Group, Model, Role, Spelling, quantization
from neuronpar.models.config import is_borrowed
from neuronpar.models.model import WRAPPER
from neuronpar.plan import Shape, Tensor, whole
from neuronpar.plan.compose import in_turns, rows, stack, transpose


def spellings(model: Model) -> list[Spelling]:
    """Alone, inside a multimodal model of either transformers generation, with no head, or under a QA head."""
    body = model.body
    prefixes = (
        (body, ""),
        (body + WRAPPER, ""),
        (WRAPPER + body, WRAPPER),
        (WRAPPER, ""),
        ("", ""),
        ("transformer.", ""),
        ("model.", ""),  # Nemotron-H in memory
    )
    return [Spelling(*prefix) for prefix in prefixes]


def spelling_of(model: Model, names: Collection[str]) -> Spelling | None:
    """The spelling that a set of tensor names uses, if they are the table's at all."""
    found = next((one for one in spellings(model) if has_embedding(model, one, names)), None)
    if found is None and any(name.startswith(model.usual_spelling.body) for name in names):
        found = model.usual_spelling
    if found is None:
        return None
    found = found._replace(fused_experts=any(name in names for name in _only_in_memory(model, found)))
    return found._replace(endings=tuple(_replaced_endings(model.having(spelling=found), names)))


def _only_in_memory(model: Model, spelling: Spelling) -> Iterator[str]:
    """Names that show the form of `fused_experts`, in which a family may rename its head too."""
    for row in model.family.fused_experts:
        if row.role is Role.HEAD:
            yield spelling.head + row.name
        elif row.roles[0].scope == "expert":
            name = spelling.body + row.name.removeprefix(model.body)
            yield from (name.replace("{layer}", str(layer)) for layer in model.sparse_layers)


def has_embedding(model: Model, spelling: Spelling, names: Collection[str]) -> bool:
    own = model.embedding.name.removeprefix(model.body)
    return spelling.body + own in names or spelling.body + model.family.other_endings.get(own, own) in names


def _replaced_endings(model: Model, names: Collection[str]) -> Iterator[str]:
    for own, other in model.family.other_endings.items():
        if (
            any(row.name.endswith(own) for row in model.rows(model.spelling.fused_experts))
            and any(name.endswith(other.format(part=0)) for name in names)
            and not any(name.endswith(own) for name in names)
        ):
            yield own


def spelled(model: Model, names: Mapping[str, Shape]) -> Model:
    """The model in the spelling of the tensors that have these names and shapes. One not yet seen has `()`."""
    if not model.has_table:
        return model
    spelling = spelling_of(model, names)
    found = model.having(spelling=spelling or model.usual_spelling)
    if model.family.turned:
        found = _by_shapes(found, names)
    if model.multimodal and not (spelling and has_layers(found, names)):
        # The table is its language model's, which this wrapper keeps under names that are not known here.
        return Model(model.config, table=False)
    if is_borrowed(model.config) and not _are_its_own(found, names):
        return Model(model.config, table=False)
    return found


def _by_shapes(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """In the form of experts that has these shapes, where both have the same names. With neither it has no table."""
    stacks = tuple(row.name.rpartition("{layer}")[2] for row in model.family.turned)
    for fused in (False, True):
        one = model.having(spelling=model.spelling._replace(fused_experts=fused))
        own = [tensor for tensor in tensors(one) if tensor.name.endswith(stacks) and tensor.name in shapes]
        if own and all(shapes[tensor.name] in ((), tensor.shape) for tensor in own):
            return one
    return Model(model.config, table=False)


def _are_its_own(model: Model, names: Collection[str]) -> bool:
    """Whether they are all of the table's, and the body has no others but buffers, scales and prediction layers."""
    own = {tensor.name for tensor in tensors(model)}
    count = model.settings["num_nextn_predict_layers"]
    after = range(model.layers, model.layers + min(count, len(names)) if type(count) is int else 0)
    predicting = tuple(f"{model.spelling.body}layers.{layer}." for layer in after)
    others = (name for name in names if name not in own and name.startswith(model.spelling.body))
    return all(name in names for name in own) and all(
        name.endswith(model.family.derived) or quantization.is_scale(name) or name.startswith(predicting)
        for name in others
    )


def has_layers(model: Model, names: Collection[str]) -> bool:
    """Whether any of the names is one that the table gives a tensor of a layer."""
    return any(
        one.name in names for one in tensors(model) if model.params[one.pieces[0].name].layer is not None
    )


def head_name(model: Model) -> str:
    return model.spelling.head + next(
        row.name for row in model.rows(model.spelling.fused_experts) if row.role is Role.HEAD
    )


def stored(model: Model, tied_head: bool = False, without: Collection[str] = ()) -> list[Tensor]:
    """Those of the table, then with `tied_head` the embedding under the head's name, and then the extras."""
    found = list(tensors(model, without))
    if tied_head and model.tied_head:
        found.append(whole(model.embedding.name, model.embedding.shape, head_name(model)))
    return [*found, *(whole(name, shape) for name, shape in model.extras.items())]


def known(model: Model) -> set[str]:
    """The names of `stored`, with a tied head's."""
    if model.spelling.endings:
        return {tensor.name for tensor in stored(model, tied_head=True)}
    return {
        *(name for name, _ in _named(model)),
        *([head_name(model)] if model.tied_head else ()),
        *model.extras,
    }


def modules_outside(model: Model, share: Share) -> set[str]:
    """The table's modules that have nothing of a share."""
    inside: dict[str, bool] = {}
    for name, group in _named(model):
        module = name.rpartition(".")[0]
        inside[module] = inside.get(module) or any(param.name in share for param in group.params)
    if model.tied_head:
        inside[head_name(model).rpartition(".")[0]] = model.embedding.name in share
    # A module's tensors may be stored under other names, whose modules are then read.
    return {module for module, needed in inside.items() if not needed and not model.spelling.endings}


def _named(model: Model) -> Iterator[tuple[str, Group]]:
    body, (own_body, own_head, _, _) = model.body, model.spelling
    for group in model.groups():
        yield (
            own_body + group.name[len(body) :] if group.name.startswith(body) else own_head + group.name,
            group,
        )


def tensors(model: Model, without: Collection[str] = ()) -> Iterator[Tensor]:
    """Those of the table, but for the modules `without`. A tied head is not among them."""
    endings = model.spelling.endings
    for name, group in _named(model):
        if without and name.rpartition(".")[0] in without:
            continue
        if not name.endswith(endings):
            yield tensor_of(name, group)
            continue
        own = next(filter(name.endswith, endings))
        tensor = tensor_of(name.removesuffix(own) + model.family.other_endings[own], group)
        yield from (
            _parts(tensor, model.settings.size(model.family.parts)) if "{part}" in tensor.name else [tensor]
        )


def _parts(tensor: Tensor, count: int) -> Iterator[Tensor]:
    """As `torch.chunk` makes them: the last may be shorter, and there may be fewer than `count`."""
    size, step = tensor.shape[0], -(-tensor.shape[0] // count)
    for number, start in enumerate(range(0, size, step)):
        run = rows(tensor, start, min(step, size - start))
        yield run._replace(name=tensor.name.replace("{part}", str(number)))


def tensor_of(name: str, group: Group) -> Tensor:
    row, first = group.row, group.params[0]
    stacked = first.expert is not None and "{expert}" not in row.name
    if len(group.params) == 1 and not stacked and not row.transposed:
        return whole(first.name, first.shape, name)
    parts = [whole(param.name, param.shape, name) for param in group.params]
    if (each := len(row.roles)) > 1:
        runs = [parts[i : i + each] for i in range(0, len(parts), each)]
        parts = [in_turns(name, run, group.turns) for run in runs]
    if row.transposed:
        parts = list(map(transpose, parts))
    return stack(name, parts) if stacked else parts[0]
