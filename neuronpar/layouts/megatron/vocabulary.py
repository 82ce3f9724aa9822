"""How many of the stored rows of the vocabulary are tokens, and how many are padding."""

from __future__ import annotations

from neuronpar import arithmetic
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.megatron.args.from_config import NEEDS
from neuronpar.layouts.megatron.args.saved import Args, count
from neuronpar.models import Model
from neuronpar.models.config import with_vocab_size


def fitted(
    model: Model, rows: int, tp: int, args: Args, place: Place, hints: Hints
) -> tuple[Model, list[str]]:
    """The model with the run's own vocabulary, and a warning if the config has another. `rows` are stored."""
    size, why = (rows, "") if rows == model.vocab else _size(model.vocab, rows, tp, args, place, hints)
    if size == model.vocab:
        return model, []
    warning = f"the config has vocab_size={model.vocab}, but {why}. {size} rows are kept, and vocab_size is set to that"
    return model.rebuilt(with_vocab_size(model.config, size)), [warning]


def _size(vocab: int, rows: int, tp: int, args: Args, place: Place, hints: Hints) -> tuple[int, str]:
    multiple = count(args, "make_vocab_size_divisible_by") or 128
    stated = count(args, "vocab_size") or 0
    # Any real tokenizer overrides --vocab-size, and a run_config.yaml's model says nothing of the tokenizer.
    exact = stated and args.get("tokenizer_type", "unknown") in (None, "NullTokenizer")
    if exact and stated == vocab and NEEDS in args and not place.beside:
        return vocab, ""  # our own output, whose padding is zeros even if the tokenizer reaches into it
    tokens = hints.tokens()
    if rows < vocab:
        if tokens and arithmetic.padded_vocab(tokens, tp, multiple) == rows:
            return rows, f"the run stored only {rows} rows, for its tokenizer's {tokens} tokens"
        return vocab, ""
    size, why = vocab, ""
    if size < stated <= rows:
        size, why = stated, f"the model was saved with vocab_size={stated}"
    if size < tokens:
        size, why = min(tokens, rows), f"the tokenizer has {tokens} tokens and the run stored {rows} rows"
    explained = arithmetic.padded_vocab(size, tp, multiple)
    if rows > explained and not (exact and stated == size):
        return (
            rows,
            f"the run stored {rows} rows where padding explains {explained}, so it may have added tokens",
        )
    return size, why
