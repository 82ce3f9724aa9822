import torch
from standins import world
from torch.utils._pytree import tree_leaves, tree_map


def xla_device():
    return torch.device("cpu")


def get_local_ordinal():
    return world.rank


def is_master_ordinal(local=True):
    return world.rank == 0


def rendezvous(tag):
    world.calls.append(("rendezvous", tag))


def mark_step():
    pass


class ToXlaTensorArena:
    """Converts, in one call, the values that `select_fn` picks from a nested container."""

    def __init__(self, convert_fn, select_fn):
        self.convert, self.select = convert_fn, select_fn

    def transform(self, data):
        converted = iter(self.convert([value for value in tree_leaves(data) if self.select(value)]))
        return tree_map(lambda value: next(converted) if self.select(value) else value, data)
