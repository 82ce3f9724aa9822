"""Rules that turn a model into each rank's stored tensors and files."""

from neuronpar.layouts.base import Layout, Rank
from neuronpar.layouts.huggingface import HuggingFace
from neuronpar.layouts.megatron import Megatron
from neuronpar.layouts.neuron import Neuron

# In the order in which they are tried on a folder.
LAYOUTS: tuple[type[Layout], ...] = (HuggingFace, Neuron, Megatron)

__all__ = ["LAYOUTS", "HuggingFace", "Layout", "Megatron", "Neuron", "Rank", "as_layout"]


def as_layout(value: Layout | str) -> Layout:
    """A layout, or the default one of that name."""
    if isinstance(value, Layout):
        return value
    for layout in LAYOUTS:
        if value == layout.name:
            return layout()
    names = ", ".join(repr(layout.name) for layout in LAYOUTS)
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"expected a layout such as Neuron(tp=8), or one of {names}, not {value!r}")
