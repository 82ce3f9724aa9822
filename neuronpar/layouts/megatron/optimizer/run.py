"""Megatron's groups, its schedule and its place in the data, from what it saves and back."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuronpar.errors import NoState, if_usable, plain
from neuronpar.layouts.megatron.args.saved import Args, count
from neuronpar.layouts.optimizer import adam
from neuronpar.layouts.training import Group, Schedule, Training, plain_values
from neuronpar.models import Model, Param, Role
from neuronpar.models.roles import BY_TOKENS, is_learned

TRAINER = "megatron"
SCHEDULER = "opt_param_scheduler"
COUNTS = ("consumed_train_samples", "consumed_valid_samples", "skipped_train_samples")
OPERATIONS = "num_floating_point_operations_so_far"
_STYLES = ("constant", "linear", "cosine", "inverse-square-root")


def chained(optimizer: object) -> list[Any]:
    """What each of a run's optimizers saved. There are several with expert parallelism."""
    if isinstance(optimizer, dict):
        return list(optimizer.values()) if all(type(key) is int for key in optimizer) else [optimizer]
    return list(optimizer) if isinstance(optimizer, list) else []


def inner(optimizer: object) -> dict[str, Any]:
    """The state dict of torch's kind that Megatron's wraps, unless the model is float32."""
    found = optimizer.get("optimizer", optimizer) if isinstance(optimizer, dict) else None
    return found if isinstance(found, dict) else {}


def groups_in(optimizers: Sequence[object]) -> list[dict[str, Any]]:
    """Those of all, each with a step if that is kept elsewhere."""
    found = []
    for optimizer in optimizers:
        state, groups = inner(optimizer).get("state"), inner(optimizer).get("param_groups")
        state = state if isinstance(state, dict) else {}
        steps = (one.get("step") if isinstance(one, dict) else one for one in state.values())
        step = next((one for one in steps if one is not None), None)
        found += [{"step": step, **one} for one in groups or () if isinstance(one, dict)]
    return found


def decays(param: Param, args: Args) -> bool:
    of_heads = args.get("apply_wd_to_qk_layernorm") or args.get("no_weight_decay_cond_type")
    return len(param.shape) > 1 or (bool(of_heads) and param.role in (Role.Q_NORM, Role.K_NORM))


def group_of(param: Param, groups: Sequence[Mapping[str, Any]], args: Args) -> int:
    """Megatron tells its groups apart by these three. It keeps none that would be empty on every rank."""

    def likeness(index: int) -> tuple[bool, ...]:
        group, decoupled = groups[index], args.get("decoupled_lr")
        is_decoupled = group.get("is_decoupled_lr") or (
            decoupled is not None and group.get("max_lr") == decoupled
        )
        return (
            (group.get("wd_mult") != 0) == decays(param, args),
            bool(group.get("is_expert_parallel")) == (param.expert is not None),
            bool(is_decoupled) == (param.role in BY_TOKENS),
        )

    return max(range(len(groups)), key=likeness)


def training(
    form: str,
    model: Model,
    common: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    args: Args,
    where: str,
) -> Training:
    """`common` is what was saved beside the tensors."""
    if (kind := args.get("optimizer", "adam")) != "adam":
        raise NoState(f"the optimizer in {where} is {plain(str(kind))}, and only Adam and AdamW are carried")
    steps = [adam.number(group["step"], "step", where) for group in groups if group.get("step") is not None]
    if not steps:
        raise NoState(f"{where} has no groups of parameters with a step")
    members: list[list[str]] = [[] for _ in groups]
    known: dict[object, int] = {}
    for name, param in model.params.items():
        if is_learned(param.role):
            if (kind := (param.role, param.bias)) not in known:
                known[kind] = group_of(param, groups, args)
            members[known[kind]].append(name)
    own = (adam.known(adam.settings({**group, "initial_lr": group.get("max_lr")}, where)) for group in groups)
    iteration, scheduler = common.get("iteration"), common.get(SCHEDULER)
    scheduler = plain_values(scheduler) if isinstance(scheduler, dict) else {}
    facts = {
        key: args[key] for key in (*COUNTS, "global_batch_size") if type(args.get(key)) is int and args[key]
    }
    if args.get("vocab_file"):  # with which Megatron requires the saved type to be the run's
        facts |= plain_values({"tokenizer_type": args.get("tokenizer_type")})
    samples = facts.get(COUNTS[0], scheduler.get("num_steps"))  # from 0.21 on, the args do not count
    run = Training(
        form=form,
        groups=[group for group in map(Group, own, members) if group.names],
        step=int(max(steps)),
        iteration=iteration if type(iteration) is int and iteration > 0 else int(max(steps)),
        samples=samples if type(samples) is int else None,
        facts={
            TRAINER: {**facts, **plain_values({OPERATIONS: common.get(OPERATIONS, 0)}), SCHEDULER: scheduler}
        },
    )
    with if_usable(KeyError, TypeError, ValueError, ArithmeticError):  # the run goes on without it
        batch = count(args, "global_batch_size") or scheduler["num_steps"] / run.iteration
        warmup, total = (round(scheduler[key] / batch) for key in ("lr_warmup_steps", "lr_decay_steps"))
        style = str(scheduler["lr_decay_style"]).replace(_STYLES[-1], "inverse_sqrt")
        return replace(run, schedule=Schedule(style, warmup, total, float(scheduler["min_lr"])))
    return run


def saved_group(
    settings: Mapping[str, Any], run: Training, decaying: bool, of_experts: bool
) -> dict[str, Any]:
    return {
        "wd_mult": float(decaying),
        "lr_mult": 1.0,
        "is_expert_parallel": of_experts,
        "is_decoupled_lr": False,
        "max_lr": settings.get("initial_lr", settings["lr"]),
        "min_lr": settings.get("min_lr", run.schedule.min_lr if run.schedule else 0.0),
        **{key: settings[key] for key in ("lr", "betas", "eps")},
        "weight_decay": settings["weight_decay"] if decaying else 0.0,
        "bias_correction": True,
        "step": run.step,
    }


def saved_scheduler(run: Training, group: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """It counts samples, of which a step has `batch`. Where the source has no schedule, the rate stays as it is."""
    if own := run.facts.get(TRAINER, {}).get(SCHEDULER):
        return dict(own)
    schedule = run.schedule or Schedule("constant", 0, max(run.iteration, 1))
    style = schedule.style.replace("inverse_sqrt", _STYLES[-1])
    return {
        "max_lr": group["max_lr"],
        "min_lr": group["min_lr"],
        "lr_warmup_steps": schedule.warmup * batch,
        "lr_decay_steps": schedule.total * batch,
        "lr_decay_style": style if style in _STYLES else "constant",
        "num_steps": run.iteration * batch if run.samples is None else run.samples,
    }


def flags(run: Training, group: Mapping[str, Any], scheduler: Mapping[str, Any], batch: int) -> str:
    """Those that go on with the run. The command line sets the schedule's shape, and the checkpoint its position."""

    def words() -> Iterator[object]:
        yield from ("--use-distributed-optimizer", "--lr", group["max_lr"], "--min-lr", group["min_lr"])
        yield from ("--weight-decay", group["weight_decay"], "--adam-eps", group["eps"])
        yield from ("--adam-beta1", group["betas"][0], "--adam-beta2", group["betas"][1])
        if batch:
            yield from ("--global-batch-size", batch)
        if schedule := run.schedule:
            yield from ("--lr-decay-style", scheduler["lr_decay_style"], "--lr-decay-iters", schedule.total)
            yield from ("--lr-warmup-iters", schedule.warmup)
        yield "--override-opt_param-scheduler"

    return shlex.join(map(str, words()))
