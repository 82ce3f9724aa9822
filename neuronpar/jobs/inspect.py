"""Describing a checkpoint from its headers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from neuronpar import dtypes, storage
from neuronpar.arithmetic import choices
from neuronpar.checkpoint import crc, saved_run
from neuronpar.checkpoint.find import NoWeights, PathLike, find
from neuronpar.checkpoint.fingerprints import fingerprints
from neuronpar.checkpoint.identity import digest
from neuronpar.checkpoint.open import open_contents
from neuronpar.checkpoint.replicas import require_agreement, settled
from neuronpar.checkpoint.reports import Health, Report
from neuronpar.errors import (
    CheckpointError,
    Incomplete,
    LayoutError,
    NoAdapterConfig,
    NoTable,
    plain,
    require_count,
    warn,
)
from neuronpar.layouts import LAYOUTS, HuggingFace, Layout, Neuron
from neuronpar.layouts.contents import Contents, Policy
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.fitting import MOST_DEVICES, Fit, fits
from neuronpar.layouts.neuron.fit import tp_with_padding
from neuronpar.layouts.training import ESSENTIAL, Training
from neuronpar.models import Model, quantization
from neuronpar.models.companions import MASTER, MOMENTS
from neuronpar.models.config import CONFIG, DTYPE_KEYS, ConfigLike, load_config
from neuronpar.models.roles import BY_HEADS
from neuronpar.plan import Shape
from neuronpar.plan.budget import make_limits
from neuronpar.storage import hub


class TensorInfo(NamedTuple):
    """One tensor of an `Inspection`.

    Fields:
        dtype: The name of its type, such as "bfloat16".
        shape: The shape of the whole tensor.
        fingerprint: Its hash as 16 hexadecimal digits, if fingerprints were asked for.
    """

    dtype: str
    shape: Shape
    fingerprint: str | None = None


class OptimizerInfo(NamedTuple):
    """The optimizer that a checkpoint has beside its weights.

    Fields:
        form: The form in which its trainer saved it, in words.
        step: The number of steps that Adam has counted.
        states: The values that `open_checkpoint` takes as its `state` for this checkpoint.
        groups: The settings of each parameter group, and under "tensors" how many it has.
        iteration: The trainer's own count of steps.
        samples: The number of samples that the run has seen, if the trainer counts them.
    """

    form: str
    step: int
    states: list[str]
    groups: list[dict[str, Any]]
    iteration: int
    samples: int | None


@dataclass(frozen=True, kw_only=True)
class Inspection(Report):
    """What `inspect` found.

    Fields:
        path: The checkpoint that was read.
        layout: Its layout, with the sizes and options that were detected.
        model_type: The architecture's name.
        dimensions: The model's main sizes by name, such as its layers and heads.
        tied: Whether the head shares the embedding's weight.
        parameters, tensor_count, file_count: The numbers of parameters, of whole tensors and of files.
        bytes: The size of one copy of every tensor, which is the disk that a Hugging Face output needs.
        bytes_by_dtype: That size by type.
        works: By layout, the values that each kind of parallelism can have for this model.
        tensors: By name, each tensor's `TensorInfo`.
        fingerprint: The model's hash, if fingerprints were asked for.
        optimizer: An `OptimizerInfo`, or None if there is no optimizer that can be carried.
        health: With `check`, each tensor's `Health` by name.
        faults: With `check`, the names of the tensors that have a NaN or an infinity, or whose copies differ
            where they should not, and then all that is `lacking`.
        lacking: With `check`, the names of the tensors that the config calls for and no file has. It also
            lists "the optimizer's state" if files of that are missing or damaged, and the paths of such files
            that only a trainer or transformers needs.
        fits: With `world_size`, a `Fit` for each way to train on that many devices.
        excluded: With `world_size`, the reason why each other layout and size does not fit.
    """

    path: str
    layout: Layout
    model_type: str
    dimensions: dict[str, int]
    tied: bool
    parameters: int
    tensor_count: int
    file_count: int
    bytes: int
    bytes_by_dtype: dict[str, int]
    works: dict[str, dict[str, list[int]]]
    tensors: dict[str, TensorInfo] | None = None
    fingerprint: str | None = None
    optimizer: OptimizerInfo | None = None
    health: dict[str, Health] | None = None
    faults: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    fits: list[Fit] | None = None
    excluded: dict[str, str] = field(default_factory=dict)


def inspect(
    path: PathLike,
    config: ConfigLike | None = None,
    *,
    fingerprint: bool = False,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    threads: int | None = None,
    check: bool = False,
    optimizer: bool = False,
    world_size: int | None = None,
) -> Inspection:
    """Describes a checkpoint in any layout, and returns an `Inspection`.

    It reads only the files' headers, unless `fingerprint`, `check` or `optimizer` is given.

    Arguments:
        path: The checkpoint, given like the `src` of `convert`. With `world_size`, a config is enough.
        fingerprint: Read the weights, and give each tensor and the model a hash that is the same in every
            layout.
        check: Read the weights, and report each tensor's range, norm, NaNs and infinities.
        optimizer: Do that for Adam's moments and the master weights too, and check that each master rounds to
            its weight. It implies `check`. They are reported under names such as "lm_head.weight:exp_avg".
        world_size: List the layouts in which this number of devices can train the model.
        config, drop, source_kv_order, replicas, threads: As in `convert`.

    >>> report = npar.inspect("examples/tiny-llama", check=True)
    >>> report.model_type, report.parameters, report.faults
    ('llama', 35104, [])
    >>> report.works["neuron"]["tp"]
    [1, 2, 4, 8]
    """
    check = check or optimizer
    reads = fingerprint or check
    opened = partial(
        open_contents,
        config=config,
        drop=drop,
        source_kv_order=source_kv_order,
        replicas=replicas,
        optimizer=None,
        described=not reads,
    )
    if world_size is not None:
        require_count("world_size", world_size)
        if world_size > MOST_DEVICES:
            raise ValueError(f"world_size is {world_size:,}, and the limit is {MOST_DEVICES:,}")
    if world_size and not reads and (planned := _from_config_alone(path, config)):
        return _with_fits(summary(planned), planned, world_size)
    if not reads and (view := hub.view(path)):
        path = view.path
    contents, lacking = _as_far_as_possible(partial(opened, path), check and not fingerprint, not fingerprint)
    if world_size and contents.model.is_adapter:
        raise _give_the_base(contents.root)
    saved = saved_run.SavedRun()
    if not lacking:  # an optimizer is read by the model's tensors
        contents, saved = saved_run.beside(contents, path, opened, check, optimizer)
    elif OPTIMIZER in contents.left_out.values():
        contents = contents.said(
            notes=["the optimizer is not read, since the model lacks some of its weights"]
        )
    prints: dict[str, int] = {}
    checked, limits = None, make_limits(threads)
    if reads:
        contents = settled(contents, limits, keep_faulty=check and not fingerprint)
        unequal = contents.source.check_replicas(limits)
        if fingerprint:
            require_agreement(contents, unequal)
            prints = fingerprints(contents, limits)
        if check:
            from neuronpar.checkpoint.checkup import checkup  # which a conversion need not import

            checked = checkup(contents, path, unequal, saved, optimizer, limits)
            lacking = list(dict.fromkeys([*lacking, *checked.lacking]))
        crc.check_rest(contents, contents.model.shapes, limits)
    tensors = {
        name: TensorInfo(
            contents.dtypes[name].name, shape, f"{prints.get(name, 0):016x}" if fingerprint else None
        )
        for name, shape in contents.model.shapes.items()
    }
    combined = _combined(tensors) if fingerprint else None
    if optimizer and (trained := saved.trained):
        for name, shown in saved.states().items():
            tensors[shown] = TensorInfo(trained.dtypes[name].name, trained.model.shapes[name])
    if checked:
        contents = contents.said(warnings=checked.warnings, notes=checked.notes)
    warn(contents.warnings)
    report = summary(contents, tensors, combined)
    if Neuron.name in report.works and not world_size and (more := tp_with_padding(Neuron(), contents.model)):
        note = f"with the vocabulary padded by convert's --padded-vocab-size, tp can also be {choices(more)} for neuron"
        report = replace(report, notes=[*report.notes, note])
    if run := saved.run:  # which is then described, and not left out
        kept = {*run.also_read, *run.file_names}
        left_out = {n: why for n, why in report.left_out.items() if why != OPTIMIZER and n not in kept}
        report = replace(report, optimizer=_described(run), left_out=left_out)
    if checked:
        report = replace(
            report, health=dict(checked.health), faults=[*checked.faults, *lacking], lacking=lacking
        )
    return _with_fits(report, contents, world_size) if world_size else report


def _as_far_as_possible(
    opened: Callable[..., Contents], may_lack: bool, may_be_apart: bool
) -> tuple[Contents, list[str]]:
    """A checkpoint that could not be converted, but of which much can be said; and the tensors that it lacks."""
    try:
        return opened(), []
    except NoAdapterConfig as error:
        if not may_be_apart:
            raise
        return opened(wrapper={"peft_type": "LORA"}).said(warnings=[str(error)]), []
    except Incomplete as error:
        if may_lack and error.names:
            with suppress(CheckpointError):  # shards mean nothing without their config
                return replace(opened(config={}), notes=(), warnings=[str(error)]), [*error.names]
        raise


def _from_config_alone(path: PathLike, config: ConfigLike | None) -> Contents | None:
    """A model that has a table, in the type that its config states, unless there are weights here to look at."""
    if not os.fspath(path).endswith(".json") or os.fspath(path).endswith(".index.json"):
        with suppress(NoWeights):
            if storage.exists(os.fspath(path)) and find(path):
                return None
    if config is None:
        config = view.path if (view := hub.view(path)) else path
    try:
        values, folder = load_config(config)
    except CheckpointError:
        if storage.exists(os.fspath(path)) and not os.fspath(path).endswith(".json"):
            return None  # opening it says what is wrong
        raise
    if not (model := Model(values)).has_table:
        if "peft_type" in values:
            raise _give_the_base(os.fspath(path))
        if storage.exists(os.fspath(path)):
            raise NoTable(
                f"{plain(model.model_type)} has no table, so its config does not tell its size. Give a checkpoint "
                "with weights, or a Hub id, of which only the headers are read"
            )
        return None
    stated = next((value for key in DTYPE_KEYS if (value := values.get(key)) in dtypes.BY_NAME), None)
    types = dict.fromkeys(model.shapes, dtypes.parse(stated or "bf16"))
    contents = Contents(model=model, layout=HuggingFace(), types=types, root=folder or os.fspath(path))
    return contents.said(notes=[] if stated else ["the config states no dtype, so the sizes assume bfloat16"])


def _give_the_base(adapter: str) -> LayoutError:
    return LayoutError(
        f"{adapter} belongs to a LoRA adapter, which is trained on top of its base model. Give the base, or "
        f"its {CONFIG}, in its place to see what fits"
    )


def _with_fits(report: Inspection, contents: Contents, devices: int) -> Inspection:
    """A quantized model is trained in 16 bits."""
    commonest = dtypes.parse(next(iter(report.bytes_by_dtype)))
    found, excluded = fits(contents.model, devices, max(commonest.size, 2) if commonest.castable else 2)
    return replace(report, fits=found, excluded=excluded)


def _described(run: Training) -> OptimizerInfo:
    groups = [{**{key: own[key] for key in ESSENTIAL}, "tensors": len(names)} for own, names in run.groups]
    states = [*MOMENTS, MASTER] if run.masters else [*MOMENTS]
    return OptimizerInfo(run.form, run.step, states, groups, run.iteration, run.samples)


def _combined(tensors: Mapping[str, TensorInfo]) -> str:
    """A model's fingerprint, as docs/fingerprint.md specifies it."""
    lines = (
        f"{name} {t.dtype} {'x'.join(map(str, t.shape))} {t.fingerprint}\n"
        for name, t in sorted(tensors.items())
    )
    return digest(line.encode(errors="surrogatepass") for line in lines)[:16]


def summary(
    contents: Contents, tensors: dict[str, TensorInfo] | None = None, fingerprint: str | None = None
) -> Inspection:
    run, contents = contents.training, contents.weights
    model, by_dtype = contents.model, Counter[str]()
    for name, dtype in contents.dtypes.items():
        by_dtype[dtype.name] += prod(model.shapes[name]) * dtype.size
    return Inspection(
        path=contents.root,
        layout=contents.layout,
        model_type=model.model_type,
        dimensions=_dimensions(model),
        tied=model.tied_head,
        parameters=sum(
            prod(shape) for name, shape in model.shapes.items() if not quantization.is_scale(name)
        ),
        tensor_count=len(model.shapes),
        file_count=len(contents.files),
        bytes=by_dtype.total(),
        bytes_by_dtype=dict(by_dtype.most_common()),
        works={name: sizes for name, layout in LAYOUTS.items() if (sizes := layout.sizes(model))},
        tensors=tensors,
        fingerprint=fingerprint,
        optimizer=_described(run) if run else None,
        left_out=dict(contents.left_out),
        notes=list(contents.notes),
        warnings=list(contents.warnings),
    )


def _dimensions(model: Model) -> dict[str, int]:
    if not model.has_table:
        return {"rank": model.config.get("r", 0)} if model.is_adapter else {}
    attention = {"heads": model.heads, "kv_heads": model.kv_heads} if model.roles & BY_HEADS else {}
    hidden = model.embedding.shape[1]
    return {
        "layers": model.layers,
        "hidden": hidden,
        **attention,
        "vocab": model.vocab,
        "experts": model.experts,
    }
