"""Tables that exist for one test."""

from dataclasses import replace
from pathlib import Path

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


def documented():
    """By `model_type`, the checks of its roles and of its cuts that the table in docs/models.md claims."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    lines = page.partition("| `model_type` | Roles | Cuts |\n")[2].partition("\n\n")[0].splitlines()[1:]
    rows = [line.strip("| ").split(" | ") for line in lines]
    found = {name: (roles, cuts) for names, roles, cuts in rows for name in names.split(", ")}
    assert len(found) == sum(len(row[0].split(", ")) for row in rows)
    return found
