"""How each generation of optimum-neuron sets up a process. Every drop-in class names its own as `_habits`."""

from typing import NamedTuple


class Habits(NamedTuple):
    init_method: str | None  # of the xla process group
    amp_flags: bool  # the partial state turns the compiler's casts off for torch.autocast
    yields_to_group: bool  # a process group of another back end takes torch-xla's place


V0_2 = Habits(init_method="xla://", amp_flags=True, yields_to_group=True)
V0_3 = Habits(init_method=None, amp_flags=True, yields_to_group=False)
V0_4 = Habits(init_method=None, amp_flags=False, yields_to_group=False)
