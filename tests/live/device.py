"""A stand-in for an accelerator's tensors: it has no address, and is reached only by slicing and copying."""

import torch
from torch.utils._pytree import tree_map_only


class OnDevice(torch.Tensor):
    uploads = []  # noqa: RUF012  # the address and size of the host memory of each copy to the device
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="lazy"
        )
        self.values_ = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain = tree_map_only(cls, lambda tensor: tensor.values_, args)
        if func is torch.ops.aten.copy_.default:
            if isinstance(args[0], cls):
                cls.uploads.append((args[1].data_ptr(), args[1].nbytes))
            func(*plain)
            return args[0]
        assert func.is_view, f"{func} would compute on the device"
        return cls(func(*plain, **(kwargs or {})))


def on_device(state):
    return {name: OnDevice(tensor.clone()) for name, tensor in state.items()}


def on_host(state):
    return {name: tensor.values_ for name, tensor in state.items()}
