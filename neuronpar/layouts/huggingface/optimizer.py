"""The one file in which the Trainer keeps a whole optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from neuronpar import storage
from neuronpar.errors import counted, listing
from neuronpar.formats import torchzip
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.disk import Output
from neuronpar.layouts.huggingface.folder import OPTIMIZERS, optimizer_in
from neuronpar.layouts.optimizer import adam, modules, numbering, trainer, trainer_files
from neuronpar.layouts.training import names_in
from neuronpar.models import Model


def read(contents: Contents, tensors: bool) -> Trained | None:
    if not (path := optimizer_in(contents.root)):
        return None
    saved = adam.parse(torchzip.read(path), path)
    has_names = any("param_names" in group for group in saved.groups)
    unsorted = has_names or trainer_files.made(saved.groups, contents.root)
    # The factors of an adapter on more than ten layers always fit both orders, so they only get a warning.
    grouped = modules.grouped(
        contents.model, saved, path, take_unsorted=unsorted or contents.model.is_adapter
    )
    routed = {name for name, param in contents.model.params.items() if param.expert is not None}
    trained = (one.tensor for _, own in grouped for one in own)
    stacked = any(len(one.shape) > 2 and one.pieces[0].name in routed for one in trained)
    facts = (
        {trainer_files.TRANSFORMERS: {"experts": "separate"}}
        if contents.model.experts and not stacked
        else {}
    )
    run = adam.training(f"torch's {storage.basename(path)}", grouped, path, in_order=True, facts=facts)
    run = trainer_files.with_files(run, contents.root)
    if not unsorted and numbering.may_be_sorted(grouped):
        doubt = (
            f"{path} has no names, so its parameters are taken to be in the model's order. Their shapes also fit the "
            "order of sorted names; if the script sorted them, as nanoGPT's does, the moments go to the wrong weights. "
            "Save such a run with neuronpar.save_shard(model, dst, optimizer=optimizer)"
        )
        run = replace(run, doubts=[doubt])
    return run, adam.moments(grouped, path) if tensors else []


def output(weights: Callable[[Model], Output], contents: Contents, experts: str | None) -> Output:
    """The Trainer resumes with `load_state_dict`, which passes over weights that have other names in memory."""
    run = contents.training
    assert run
    fused = (experts or run.facts.get(trainer_files.TRANSFORMERS, {}).get("experts")) != "separate"
    found = weights(modules.in_memory(contents.model, fused))
    groups, warnings = trainer.groups(contents, fused)
    files = {
        OPTIMIZERS[0]: torchzip.frame(adam.state_dict(contents, groups), "optimizer"),
        **trainer.files(run, [settings for settings, _ in groups]),
    }
    call = "from_pretrained(FOLDER)"
    if contents.model.is_adapter:
        call = "PeftModel.from_pretrained(base, FOLDER, is_trainable=True)"
    how = f"load the model with {call}, and call trainer.train(resume_from_checkpoint=FOLDER)"
    notes = [*found.notes, how, *trainer.notes(run)]
    if (ordered := modules.in_order(contents.model, fused)) is None:
        unless = "Unless the Trainer made those," if len(groups) == 2 else "The Trainer's own has two, so"
        notes.append(
            f"the optimizer keeps the source's {counted(len(groups), 'group')}. {unless} give it one like the source's "
            f"as optimizers=. The order of the parameters is not known here: {modules.why_no_order(contents.model)}"
        )
    elif frozen := [one.name for one in ordered if not run.trains(one)]:
        notes.append(
            "before the Trainer makes its optimizer, freeze all that the param_names in optimizer.pt do not list, as "
            f"in the source: {listing(frozen)}"
        )
    if run.in_order and [{*names_in(own)} for _, own in groups] != [{*one.names} for one in run.groups]:
        notes.append(
            "the optimizer has the Trainer's two groups, which are not the source's. If your script makes its own "
            "optimizer, resume with neuronpar.load_into(model, FOLDER, optimizer=optimizer)"
        )
    if fused and contents.model.experts and contents.model.family.fused_experts:
        notes.append("the experts are fused, as transformers 5 trains them; for 4, give --experts separate")
    return replace(found, files={**files, **found.files}, notes=notes, warnings=[*found.warnings, *warnings])
