"""A padded vocabulary. Neuron's models know no padding, so their config must count the new rows as tokens.

The config also records the true size. A trainer saves that key again, so its checkpoints are trimmed too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar import storage
from neuronpar.formats import jsonfile
from neuronpar.layouts.disk import Hints
from neuronpar.models import Model
from neuronpar.models.config import CONFIG, text_part, with_vocab_size

KEY = "neuronpar_vocab_padding"  # [true size, padded size]


def config_keys(model: Model, rows: int) -> dict[str, Any]:
    """What to set in the config of an output with `rows` rows."""
    padded = with_vocab_size(model.config, rows)
    return {
        **{key: padded[key] for key in ("vocab_size", "text_config") if key in padded},
        KEY: [model.vocab, rows],
    }


def note(model: Model, rows: int) -> str:
    return (
        f"the vocabulary is padded from {model.vocab} to {rows} with rows of zeros, and the config says {rows}. "
        "Each new token has a logit of 0, so it takes a share of the softmax and can be sampled, until training "
        "pushes it down. Converting back removes those rows"
    )


def trimmed(root: str, hints: Hints) -> tuple[Mapping[str, Any], int | None]:
    """The config of the model before it was padded, and the padded size; or else the given config and None.

    All the rows stay for a caller that has a model of the padded size, and if tokens were added in them.
    """
    config, wanted, path = hints.config, hints.vocab_size, storage.join(root, CONFIG)
    own = jsonfile.read(path) if wanted is not None and storage.exists(path) else config
    match own.get(KEY):
        case [int(true), int(padded)] if true < padded == text_part(own).get("vocab_size"):
            if wanted == true or (wanted is None and hints.tokens() <= true):
                return {k: v for k, v in with_vocab_size(config, true).items() if k != KEY}, padded
    return config, None
