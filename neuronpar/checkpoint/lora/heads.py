"""The task's head that an adapter brings, and the class, the labels and the names that go with it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from neuronpar.checkpoint import extras
from neuronpar.checkpoint.lora.names import Parts, base_tensors
from neuronpar.checkpoint.lora.settings import is_trained_whole
from neuronpar.checkpoint.whole import with_copies, with_names
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.contents import Contents, without
from neuronpar.models import Model, Role
from neuronpar.models.config import amended, labels, with_vocab_size
from neuronpar.models.renaming import renamer
from neuronpar.models.vocabulary import PREDICTS, is_embedding, is_token_head
from neuronpar.plan import Shape, Tensor

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
}
_LABELLED = re.compile(r"(Classification|QuestionAnswering|SemanticSegmentation)$")
# The layers with a row for each label. Of several in one head, the first here is the last to be applied.
_OUTPUTS = (
    "score.out_proj", "classifier.out_proj", "classification_head.out_proj", "qa_outputs.out_proj",
    "classifier.linear_out", "classifier.linear", "classifier.1", "logits_proj", "classifier", "score", "qa_outputs",
    "classifier.dense", "sequence_summary.summary",
)  # fmt: skip
# The layer before the output layer, where PEFT does not save it by itself and a base may well lack it.
_INNER = {
    "ForSequenceClassification": {
        "pooler": "albert bert canine deberta deberta-v2 ernie fnet layoutlm luke megatron-bert roc_bert squeezebert",
        "head.dense": "modernbert modernbert-decoder",
        "projector": "data2vec-audio hubert sew sew-d unispeech unispeech-sat wav2vec2 wav2vec2-bert "
        "wav2vec2-conformer wavlm",
    },
    "ForAudioClassification": {"projector": "whisper"},
    "ForTokenClassification": {"head.dense": "modernbert"},
}
_BESIDE = ("v_head.", "value_head.", "reward_head.")  # which trainers use together with the model's own head
_LOST = "Training began with random values there, which were not saved. Train with {} in modules_to_save"


def trained_class(base: Model, settings: Mapping[str, Any]) -> str:
    """PEFT records the class or the task. If neither says more, it is the base's class."""
    stated, recorded = _class_of(base), settings.get("auto_mapping")
    if task := _TASKS.get(str(settings.get("task_type"))):
        trained = _for_task(base, task)
        # Any class may be trained under these tasks, so they only tell that a bare body had a head.
        if PREDICTS.search(trained) and (not stated.endswith("Model") or base.config.get("auto_map")):
            return stated or trained
    elif isinstance(recorded, Mapping) and str(recorded.get("parent_library")).startswith("transformers"):
        trained = str(recorded.get("base_model_class"))
    else:
        return stated
    return stated if PREDICTS.search(trained) and PREDICTS.search(stated) else trained


def _class_of(model: Model) -> str:
    stated = model.config.get("architectures")
    return str(stated[0] if stated and isinstance(stated, list) else model.family.architecture)


def _for_task(base: Model, task: str) -> str:
    if task == "ForCausalLM" and base.has_table and not base.multimodal:
        return base.family.architecture
    return re.sub(r"For[A-Z].*|((With)?LMHead)?Model$", "", _class_of(base)) + task


def with_heads(
    base: Contents, adapter: Contents, targets: dict[str, Parts], architecture: str
) -> tuple[Contents, dict[str, Parts]]:
    """Takes over the heads that the base lacks, or has for another number of labels."""
    model, (found, _) = base.model, base_tensors(base.model, targets)
    if PREDICTS.search(architecture) and "score.weight" in targets.keys() - found.keys():
        task = "TOKEN_CLS" if "score.bias" in targets else "SEQ_CLS"  # whatever task_type says
        architecture = _for_task(model, _TASKS[task])
    changed, predicts = architecture != _class_of(model), bool(PREDICTS.search(architecture))
    body = _body(found)
    tied = predicts and (
        model.tied if model.has_table else model.config.get("tie_word_embeddings") is not False
    )

    def is_new(name: str) -> bool:
        """Only another class has tensors that the base lacks. Those in its body are the base's, renamed."""
        outside = not name.startswith(f"{body}.") or name.startswith(f"{body}.pooler.")
        shared = is_embedding(name) or (tied and is_token_head(name))
        return changed and name not in found and outside and not shared

    new = [name for name in targets if is_new(name) or (name.startswith(_BESIDE) and name not in found)]
    if lost := [name for name in new if "saved" not in targets[name] and is_task_layer(name)]:
        raise CheckpointError(
            f"the adapter has LoRA factors for {listing(lost)}, which {plain(architecture)} has and the base does "
            f"not. {_LOST.format('that layer')}, and not in target_modules"
        )
    own = [name for name in found if extras.is_head(name) or _output_rank(name) is not None]
    heads = {
        name: targets[name]["saved"]
        for name in (*own, *new)
        if "saved" in targets[name]
        and (
            name in own
            or is_trained_whole(name, adapter.config)
            or is_token_head(name)
            or is_task_layer(name)
        )
    }
    if not heads:
        if tied and any(is_embedding(name) or is_token_head(name) for name in targets):
            # The head may come to be stored, which takes the class and the names of a model that has one.
            return _as_class(base, architecture, found) if changed else _with_body(base, found), targets
        headless = changed and _LABELLED.search(architecture)
        warning = (
            f"the adapter was trained as {plain(architecture)}, but did not save that class's head, so only the body "
            "is merged. To keep a head, train with it in modules_to_save"
        )
        return base.said(warnings=[warning] if headless else []), targets

    if changed:
        base = _as_class(base, architecture, found)
    stored = {name: one.pieces[0].name for name, one in base_tensors(base.model, targets)[0].items()}
    base = with_copies(base, adapter, {stored.get(name, name): saved for name, saved in heads.items()})
    model = base.model.having(
        extras={n: s for n, s in base.model.extras.items() if n not in base.model.params}
    )
    shapes = {name: adapter.model.shapes[saved] for name, saved in heads.items()}
    if model.config:
        model = model.having(config=_sized(model.config, architecture, shapes))
    if changed:
        _require_inner(model, architecture)
    if beside := [name for name in heads if name.startswith(_BESIDE)]:
        base = base.said(
            warnings=[f"{listing(beside)} is carried, but only the trainer's own class makes use of it"]
        )
    rest = {name: parts for name, parts in targets.items() if name not in heads or len(parts) > 1}
    return replace(base, model=model).said(notes=[f"the adapter brings {listing(heads)}"]), rest


def is_task_layer(name: str) -> bool:
    """Whether it is known as a part of some task's head."""
    return extras.is_head(name) or bool(re.search(r"(^|\.)pooler\.|^(projector|head|dense)\.", name))


def _output_rank(name: str) -> int | None:
    module = name.rpartition(".")[0]
    return next((i for i, one in enumerate(_OUTPUTS) if module in (one, f"decode_head.{one}")), None)


def _body(found: Collection[str]) -> str:
    """The attribute under which the trained model had its layers."""
    firsts = Counter(
        name.partition(".")[0] for name in found if not is_task_layer(name) and not is_token_head(name)
    )
    return firsts.most_common(1)[0][0] if firsts else ""


def _sized(config: Mapping[str, Any], architecture: str, heads: Mapping[str, Shape]) -> Mapping[str, Any]:
    """With as many labels or tokens as the output layer has rows."""
    if "lm_head.weight" in heads:
        if architecture.endswith("ForCTC"):
            return with_vocab_size(config, heads["lm_head.weight"][0])
        return config
    matrices = [name for name, shape in heads.items() if len(shape) > 1]
    ranks = {name: rank for name in matrices if (rank := _output_rank(name)) is not None}
    if not matrices or not _LABELLED.search(architecture):
        return config
    output = min(matrices, key=lambda name: (ranks.get(name, len(_OUTPUTS)), heads[name][0]))
    count = heads[output][0]
    if count == (config.get("num_labels") or len(config.get("id2label") or "01")):
        return config
    return {**amended(config, problem_type=None, num_labels=None, _num_labels=None), **labels(count)}


def _as_class(base: Contents, architecture: str, found: Mapping[str, Tensor]) -> Contents:
    """With the body where that class has it, and without a head for tokens unless it predicts them."""
    predicts = bool(PREDICTS.search(architecture))
    if not predicts:
        reason = "the adapter's task has a head of its own"
        if base.model.has_table and (head := base.model.find(Role.HEAD)):
            base = replace(base, held=without(base.held, [head.name])).said(left_out={head.name: reason})
        used = {one.pieces[0].name for one in found.values()}
        old = [name for name in base.model.extras if is_token_head(name) and name not in used]
        base = extras.dropped(base, old, reason)
    base = _with_body(base, found)
    if not base.model.config or architecture.startswith("For"):  # the base does not name its own class
        return base
    model = base.model.having(causal=False).rebuilt({**base.model.config, "architectures": [architecture]})
    return replace(base, model=model).said(notes=[f"the result is a {plain(architecture)}"])


def _with_body(base: Contents, found: Mapping[str, Tensor]) -> Contents:
    """A class looks for its body under its own prefix. Those of multimodal models do their own renaming."""
    model, body = base.model, _body(found)
    inside = {name: one.name for name, one in found.items() if name.startswith(f"{body}.")}
    if not inside or model.multimodal or model.config.keys() & {"text_config", "vision_config"}:
        return base
    name, stored = next(iter(inside.items()))
    rest, renamed = name.partition(".")[2], renamer(model.config)(stored)
    if model.has_table:
        old = model.spelling.body
        if f"{body}." not in (model.body, "transformer."):
            return base
        base = replace(base, model=model.having(spelling=model.spelling._replace(body=f"{body}.")))
    elif rest in (stored, renamed):
        old, bare = "", [n for n in model.extras if not is_token_head(n) and not extras.is_head(n)]
        base = with_names(base, {n: f"{body}.{n}" for n in bare})
    elif name != renamed and stored.partition(".")[2] == rest:
        old = stored.removesuffix(rest)
        base = with_names(base, {n: f"{body}.{n[len(old) :]}" for n in model.extras if n.startswith(old)})
    else:
        return base
    warning = (
        f"the trained model had its layers under {plain(body)}, where the base has {plain(old[:-1])}. from_pretrained "
        "leaves such layers random, so the result is right only if the base's weights were put there for training"
    )
    return base.said(warnings=[] if old in ("", f"{body}.") else [warning])


def _require_inner(model: Model, architecture: str) -> None:
    layers = next((one for task, one in _INNER.items() if architecture.endswith(task)), {})
    for module, types in layers.items():
        pattern = re.compile(rf"([^.]+\.)?{re.escape(module)}\.")
        if model.model_type in types.split() and not any(map(pattern.match, model.extras)):
            raise CheckpointError(
                f"{plain(architecture)} has a {module} before its output layer, and neither the base nor the adapter "
                f"holds it. {_LOST.format(module.partition('.')[0])}"
            )
