"""Stand-ins for torch-xla, neuronx-distributed and the default process group, which record their calls."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
import torch.distributed as dist


class NeuronStack:
    def __init__(self, monkeypatch, world_size, rank=0, state=None):
        state = state or {}
        self.calls = []
        self.flags_at_start = None
        self.started = state.get("distributed_initialized", True)
        self.has_groups = state.get("model_parallel_initialized", False)
        self.sizes = (1, 1) if self.has_groups else None
        if state.get("torchrun"):
            monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")

        contents = {
            "torch_xla.distributed.xla_backend": {},
            "torch_xla.runtime": {"world_size": lambda: world_size, "global_ordinal": lambda: rank},
            "torch_xla.core.xla_model": {
                "get_local_ordinal": lambda: rank % 32,
                "xla_device": lambda: torch.device("xla:0"),
                "rendezvous": lambda tag: self.calls.append(["rendezvous", tag]),
            },
            "neuronx_distributed.parallel_layers.parallel_state": {
                "model_parallel_is_initialized": lambda: self.has_groups,
                "initialize_model_parallel": self._initialize_model_parallel,
                "destroy_model_parallel": lambda: setattr(self, "has_groups", False),
                "get_tensor_model_parallel_size": lambda: self.sizes[0],
                "get_pipeline_model_parallel_size": lambda: self.sizes[1],
                "get_data_parallel_size": lambda: world_size // (self.sizes[0] * self.sizes[1]),
                "get_data_parallel_rank": lambda: rank % (world_size // self.sizes[1]) // self.sizes[0],
                # Not the plain grid's order, as on Trainium2.
                "get_tensor_model_parallel_rank": lambda: self.sizes[0] - 1 - rank % self.sizes[0],
                "get_pipeline_model_parallel_rank": lambda: rank * self.sizes[1] // world_size,
                "get_data_parallel_group": lambda: "NxD's data-parallel group",
            },
        }
        modules = {}
        for name, members in contents.items():
            parts = name.split(".")
            for depth in range(1, len(parts) + 1):
                module = modules.setdefault(path := ".".join(parts[:depth]), ModuleType(path))
                if depth > 1:
                    setattr(modules[".".join(parts[: depth - 1])], parts[depth - 1], module)
            vars(module).update(members)
        for name, module in modules.items():
            module.__spec__ = ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(dist, "is_initialized", lambda: self.started)
        monkeypatch.setattr(dist, "init_process_group", self._init_process_group)

        # What the classes change for good on this stack.
        monkeypatch.setenv("PATH", os.environ["PATH"])
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", torch.cuda.is_bf16_supported)
        for name, module in list(sys.modules.items()):
            if name.startswith("accelerate") and "is_torch_xla_available" in vars(module):
                monkeypatch.setattr(module, "is_torch_xla_available", module.is_torch_xla_available)
                monkeypatch.setattr(module, "xm", None, raising=False)

    def _init_process_group(self, **options):
        self.calls.append(["init_process_group", options])
        self.flags_at_start = os.environ.get("NEURON_CC_FLAGS")
        self.started = True

    def _initialize_model_parallel(self, **sizes):
        self.calls.append(["initialize_model_parallel", sizes])
        self.sizes = sizes["tensor_model_parallel_size"], sizes["pipeline_model_parallel_size"]
        self.has_groups = True
