"""Which tensors have a row for each token, in a model with no table. The names are those on disk."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from neuronpar.models import Model
from neuronpar.models.config import text_part

# The classes that predict tokens.
PREDICTS = re.compile(r"(For(CausalLM|ConditionalGeneration|MaskedLM)|LMHead(Model)?|MTModel)$")
# The types whose head is not lm_head, and those of masked models, for which nothing is assumed.
_TYPES_BY_HEAD = {
    "cls.predictions.decoder": "bert big_bird deberta deberta-v2 ernie fnet layoutlm megatron-bert roc_bert roformer",
    "lm_head.decoder": "bert-generation camembert data2vec-text esm longformer mpnet roberta roberta-prelayernorm "
    "xlm-roberta xlm-roberta-xl xmod",
    "predictions.decoder": "albert",
    "decoder": "modernbert modernbert-decoder",
    "vocab_projector": "distilbert",
    "generator_lm_head": "convbert electra",
    "embed_out": "gpt_neox gpt_neox_japanese",
    "head": "rwkv",
    "output": "git",
    "output_projection": "biogpt trocr",
    "proj_out": "canary cohere_asr cohere_asr_v2 moonshine moonshine_streaming whisper",
    "pred_layer.proj": "flaubert xlm",
    "lm_loss": "xlnet",
    "lm_head.out_proj": "t5gemma t5gemma2",
    "text_decoder.cls.predictions.decoder": "blip",
}
_HEADS = {model_type: head for head, types in _TYPES_BY_HEAD.items() for model_type in types.split()}
# These tie more than a head and an embedding, or keep them in ways of their own.
_IRREGULAR = ("blt", "fsmt", "kyutai_speech_to_text", "pop2piano", "prophetnet", "udop")
_EMBEDDING = re.compile(
    r"(^|\.)(shared|embed_tokens|embed_in|wte|w|(word|tok|token)_embeddings?|tokens_embed|embeddings)\.weight$"
)
_TOWER = re.compile(r"(language|text)_model\.(?=.*\.)")


def head_of(config: Mapping[str, Any], architecture: str, embedding: str) -> str | None:
    """The name of the weight that the class ties to its embedding, if that is known."""
    model_type = str(config.get("model_type"))
    if model_type in _IRREGULAR or not PREDICTS.search(architecture):
        return None
    if model_type in _HEADS:
        return f"{_HEADS[model_type]}.weight"
    if architecture.endswith("ForMaskedLM"):
        return None
    tower = _TOWER.match(embedding)
    return f"{tower[0] if tower else ''}lm_head.weight"


def is_token_head(name: str) -> bool:
    """Whether it is the weight or a bias of some class's layer that predicts tokens."""
    module = _TOWER.sub("", name).rpartition(".")[0]
    return module == "lm_head" or module in _TYPES_BY_HEAD or f"{module}.decoder" in _TYPES_BY_HEAD


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def by_token(model: Model) -> list[str]:
    """The extras with a row for each token. A layer's tensors and the positions may have as many by chance."""
    size = text_part(model.config).get("vocab_size")
    return [
        name
        for name, shape in model.extras.items()
        if (shape[:1] == (size,) or shape == (1, size))
        and not re.search(r"position|\bwpe\b", name)
        and (not re.search(r"\.\d+\.", name) or re.search(r"embed_tokens|head\.", name))
    ]


def embedding_of(model: Model) -> str | None:
    """The one that a head would be tied to: an encoder and a decoder's common one, or else the decoder's."""
    sized = by_token(model) if "vocab_size" in text_part(model.config) else model.extras
    names = [name for name in sized if is_embedding(name) and len(model.extras[name]) == 2]
    return min(names, key=lambda n: ("shared." not in n, "decoder." not in n, len(n)), default=None)


def other_names(model: Model, embedding: str, head: str | None) -> list[str]:
    """The names that the embedding has in memory besides its own, unless other values are stored under them."""
    names = []
    if embedding.rpartition(".")[0].endswith("shared"):
        sides = (embedding.removesuffix("shared.weight") + side for side in ("encoder.", "decoder."))
        names += [
            f"{side}embed_tokens.weight" for side in sides if any(n.startswith(side) for n in model.extras)
        ]
    return [*names, head] if head and may_be_tied(model, embedding, head) else names


def may_be_tied(model: Model, embedding: str, head: str | None = None) -> bool:
    """Not if the config says so, or if some other tensor looks like the head."""
    config, stored = model.config, model.extras
    if config.get("tie_word_embeddings", text_part(config).get("tie_word_embeddings")) is False:
        return False
    rivals = [
        name
        for name in (by_token(model) if config else filter(is_token_head, stored))
        if stored[name] == stored[embedding] and name != head and not is_embedding(name)
    ]
    return head in stored or not rivals


def bias_of(model: Model, head: str | None) -> dict[str, str]:
    """BERT's head has its bias under a second name too, which the same setting ties."""
    owner = (head or "").removesuffix(".decoder.weight")
    return {f"{owner}.decoder.bias": f"{owner}.bias"} if f"{owner}.bias" in model.extras else {}


def unstored(model: Model) -> dict[str, str]:
    """The names that transformers fills by tying, each with the stored tensor that it stands for."""
    embedding, classes = embedding_of(model), model.config.get("architectures")
    if model.has_table or not embedding or not classes or model.config.get("auto_map"):
        return {}
    head = head_of(model.config, str(classes[0] if isinstance(classes, list) else classes), embedding)
    names = other_names(model, embedding, head)
    tied = dict.fromkeys(names, embedding) | (bias_of(model, head) if head in names else {})
    return {name: own for name, own in tied.items() if name not in model.extras}
