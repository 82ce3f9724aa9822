"""What the stand-ins for the Neuron stack share: this process's place among the ranks, and empty names.

The folder goes on PYTHONPATH. Nothing in it communicates, so ranks run one after another in one process.
"""

import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType


@dataclass
class World:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    tp_rank: int = 0
    pp_rank: int = 0
    dp_rank: int = 0
    has_groups: bool = False
    platform: str = "trn1"
    calls: list = field(default_factory=list)

    def become(self, **place):
        """Start again as this rank of these sizes. What is not named gets its default."""
        vars(self).update(vars(World(**{"has_groups": True, **place})))

    @property
    def size(self):
        return self.tp * self.dp * self.pp

    @property
    def rank(self):
        return (self.pp_rank * self.dp + self.dp_rank) * self.tp + self.tp_rank


world = World()


def unavailable(name):
    """A name that can be imported and derived from, but not called."""

    def refuse(self, *args, **kwargs):
        raise NotImplementedError(f"{name} has only an empty stand-in")

    return type(name, (), {"__init__": refuse})


def declare(package, modules):
    """Make modules below `package`, each with the empty names that its text lists."""
    for path, names in modules.items():
        parent = sys.modules[package]
        for part in path.split("."):
            name = f"{parent.__name__}.{part}"
            if name not in sys.modules:
                sys.modules[name] = ModuleType(name)
                sys.modules[name].__spec__ = ModuleSpec(name, None, is_package=True)
                sys.modules[name].__path__ = []
                setattr(parent, part, sys.modules[name])
            parent = sys.modules[name]
        vars(parent).update({name: unavailable(name) for name in names.split()})
