"""Before 0.4, `from_pretrained` unties a tied config, and copies the embedding to the head after loading.

0.2.2 always does so, and 0.3.0 under PP, where the last stage has not loaded the embedding that it copies.
"""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

TIE = "tie_word_embeddings"


def later_copies(model: Any, options: Mapping[str, Any], weight_file: str) -> dict[str, str]:
    """The head's name and the embedding's, if upstream is going to copy one from the other."""
    if (
        not import_module("optimum.neuron.version").__version__.startswith(("0.2.", "0.3."))
        or getattr(model.config, TIE)
        or model.get_output_embeddings() is None
        or not _asked_to_tie(model, options, weight_file)
    ):
        return {}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return {names[model.get_output_embeddings()]: names[model.get_input_embeddings()]}


def _asked_to_tie(model: Any, options: Mapping[str, Any], weight_file: str) -> bool:
    config = options.get("config")
    if hasattr(config, TIE):
        return bool(getattr(config, TIE))
    if TIE in options:
        return bool(options[TIE])
    if config is None:
        return bool(getattr(model.config.from_pretrained(os.path.dirname(weight_file)), TIE))
    place = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
    asked = model.config.from_pretrained(config, **{key: options[key] for key in place if key in options})
    return bool(getattr(asked, TIE))
