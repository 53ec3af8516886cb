"""A second device on a machine without one: "meta" tensors are given memory, and a GPU's rules about mixing."""

import contextlib
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
DEVICE = torch.device("meta")
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


def _there(tensor):
    return tensor.device == DEVICE


def _on(storage, like, device):
    return torch.empty(0, dtype=like.dtype, device=device).set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.memory = {}  # Each storage on the device, which is kept so that its id stays its own, and its bytes.

    def to_host(self, tensor):
        return _on(self.memory[tensor.untyped_storage()._cdata][1], tensor, "cpu") if _there(tensor) else tensor

    def to_device(self, tensor, known):
        host = tensor.untyped_storage()
        if host._cdata not in known:
            known[host._cdata] = storage = torch.UntypedStorage(host.nbytes(), device=DEVICE)
            self.memory[storage._cdata] = storage, host
        return _on(known[host._cdata], tensor, DEVICE)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there, asked = [x for x in given if _there(x)], kwargs.get("device")
        if not there and asked != DEVICE:
            return operation(*args, **kwargs)
        if there and operation not in COPIES:
            # Numbers may stay on the host unless they are written to, and so may indices into a tensor on the device.
            indices = args[1] if operation in INDEXING and _there(args[0]) else ()
            strays = [x for x in given if not _there(x) and x.ndim and not any(x is index for index in indices)]
            if strays or (operation._schema.is_mutable and not _there(given[0])):
                raise RuntimeError(f"{operation} was given tensors on two devices.")
        if asked is not None:
            kwargs["device"] = torch.device("cpu")
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        host_args, host_kwargs = pytree.tree_map_only(torch.Tensor, self.to_host, (args, kwargs))
        result = operation(*host_args, **host_kwargs)
        if isinstance(result, torch.Tensor) and args and result is host_args[0]:
            return args[0]
        if asked is not None and asked != DEVICE:
            return result
        known = {self.memory[x.untyped_storage()._cdata][1]._cdata: x.untyped_storage() for x in there}
        return pytree.tree_map_only(torch.Tensor, lambda x: self.to_device(x, known), result)


class _Constructors(TorchFunctionMode):
    """torch drops the data when it is asked for a new "meta" tensor, and callers take `is_meta` to mean no data."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == torch.Tensor.is_meta.__get__:
            return False
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            kwargs["device"] = None
            return function(*args, **kwargs).to(DEVICE)
        if function is torch.Tensor.new_tensor and _there(args[0]):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function is torch.Tensor.__setitem__ and _there(args[0]) and isinstance(args[2], int | float):
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype)
        return function(*args, **kwargs)


@contextlib.contextmanager
def second_device():
    with warnings.catch_warnings(), _Operations(), _Constructors():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        yield "meta"
