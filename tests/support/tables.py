"""Tables that exist for one test."""

from dataclasses import replace

from neuronpar.models import families
from neuronpar.models.families import _FAMILIES

LAYER = "model.layers.{layer}."


def like_llama(monkeypatch, *rows, base="llama", **fields):
    """Registers "toy": Llama, or `base`, with these rows added, or in place of those that have their roles."""
    llama = families()[base]
    kept = [row for row in llama.rows if all(row.role is not other.role for other in rows)]
    toy = replace(llama, model_type="toy", architecture="ToyForCausalLM", rows=[*kept, *rows], **fields)
    monkeypatch.setitem(_FAMILIES, "toy", toy)
    return "toy"
