"""The one file in which the Trainer keeps a whole optimizer."""

from __future__ import annotations

from dataclasses import replace

from neuronpar import storage
from neuronpar.formats import torchzip
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.disk import Output
from neuronpar.layouts.huggingface.folder import OPTIMIZERS, optimizer_in
from neuronpar.layouts.optimizer import adam, modules, trainer
from neuronpar.models.companions import MOMENTS


def read(contents: Contents, tensors: bool) -> Trained | None:
    if not (path := optimizer_in(contents.root)):
        return None
    saved = torchzip.read(path)
    grouped = modules.grouped(contents.model, adam.parse(saved, path), path)
    stacked = any(len(one.tensor.shape) > 2 for _, own in grouped for one in own)
    facts = {trainer.TRANSFORMERS: {"experts": "separate"}} if contents.model.experts and not stacked else {}
    run = adam.training(f"torch's {storage.basename(path)}", grouped, path, in_order=True, facts=facts)
    return trainer.with_files(run, contents.root), adam.moments(grouped, path) if tensors else []


def added(output: Output, contents: Contents, experts: str | None) -> Output:
    run = contents.training
    assert run
    fused = (experts or run.facts.get(trainer.TRANSFORMERS, {}).get("experts")) != "separate"
    groups, warnings = trainer.groups(contents, fused)
    files = {
        OPTIMIZERS[0]: torchzip.frame(adam.state_dict(contents, groups), "optimizer"),
        **trainer.files(run, [settings for settings, _ in groups]),
    }
    notes = ["resume with trainer.train(resume_from_checkpoint=FOLDER)", *trainer.notes(run)]
    if fused and contents.model.experts and contents.model.family.fused_experts:
        notes.append(
            f"the {' and '.join(MOMENTS)} of the experts are for transformers 5; for 4, give --experts separate"
        )
    return replace(
        output,
        files={**files, **output.files},
        notes=[*output.notes, *notes],
        warnings=[*output.warnings, *warnings],
    )
