"""Rules that turn a model into each rank's stored tensors and files."""

from neuronpar.layouts.base import Layout, Rank
from neuronpar.layouts.dcp import DCP
from neuronpar.layouts.deepspeed import DeepSpeed
from neuronpar.layouts.disk import OnDisk
from neuronpar.layouts.fsdp import RankFiles
from neuronpar.layouts.huggingface import HuggingFace
from neuronpar.layouts.megatron import Megatron
from neuronpar.layouts.neuron import Neuron
from neuronpar.layouts.vendor import Vendor
from neuronpar.layouts.vllm import VLLM

# In the order in which they are tried on a folder.
LAYOUTS: dict[str, type[OnDisk]] = {
    layout.name: layout for layout in (HuggingFace, Neuron, Megatron, DCP, DeepSpeed, RankFiles, Vendor, VLLM)
}

__all__ = [
    "DCP",
    "LAYOUTS",
    "VLLM",
    "DeepSpeed",
    "HuggingFace",
    "Layout",
    "Megatron",
    "Neuron",
    "OnDisk",
    "Rank",
    "as_layout",
    "on_disk",
]


def as_layout(value: Layout | str) -> Layout:
    """A layout, or the default one of that name."""
    if isinstance(value, Layout):
        return value
    if isinstance(value, str) and value in LAYOUTS:
        return LAYOUTS[value]()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(
        f"expected a layout such as Neuron(tp=8), or one of {', '.join(map(repr, LAYOUTS))}, not {value!r}"
    )


def on_disk(value: Layout | str) -> OnDisk:
    layout = as_layout(value)
    if not isinstance(layout, OnDisk):
        raise TypeError(f"the layout {layout} has no files; choose one that has with to=")
    return layout
