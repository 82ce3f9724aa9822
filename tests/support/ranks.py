"""`run_on_ranks` for this suite. What its test modules import is loaded once, and not by every rank."""

from neuronpar import testing

_ALWAYS = ("pytest", "neuronpar.testing.generate", "tests.support.folders")
# Launches with the same `preload` share one server.
TRANSFORMERS = (
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
)


def run_on_ranks(function, size, *arguments, preload=(), **options):
    return testing.run_on_ranks(function, size, *arguments, preload=(*_ALWAYS, *preload), **options)
