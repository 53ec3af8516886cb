"""A GPU's rules on a machine without one.

`second_device` gives "meta" tensors memory, a generator of their own, and a GPU's rules about mixing and capture.
`Emulator` stands in for CUDA graphs, there or on the CPU: operations are recorded once, and replayed without Python.
"""

import contextlib
import gc
import warnings
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from canter import graphs
from canter.graphs import cuda
from canter.modules import moments

aten = torch.ops.aten
DEVICE = torch.device("meta")
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# They wait for the device, to read a value or to find a shape.
READS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.equal.default}
MOST_BYTES_A_PARAMETER = 20  # Of a step of Adam: the weight, its gradient, a clipped one, and two moments.


def _there(tensor):
    return tensor.device == DEVICE


def _on(storage, like, device):
    return torch.empty(0, dtype=like.dtype, device=device).set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )


def _tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _is_masked(operation, args):
    return operation in INDEXING and any(i is not None and i.dtype is torch.bool for i in args[1])


def _crosses(operation, args, kwargs):
    """Whether it copies between the host and the device."""
    if operation is aten.copy_.default:
        return _there(args[0]) != _there(args[1])
    return operation is aten._to_copy.default and (kwargs.get("device") or args[0].device) != args[0].device


class Device(TorchDispatchMode):
    """`reads` counts the times that the host has waited for it, and `allocated` the bytes that it has handed out."""

    name = "meta"

    def __init__(self, has_float64):
        super().__init__()
        self.memory = {}  # Each storage on the device, which is kept so that its id stays its own, and its bytes.
        self.generator, self.has_float64 = torch.Generator().manual_seed(torch.initial_seed()), has_float64
        self.reads = self.allocated = 0
        self.is_silent = False

    @contextlib.contextmanager
    def unread(self):
        """A block in which nothing may be read on the host."""
        outer, self.is_silent = self.is_silent, True
        try:
            yield
        finally:
            self.is_silent = outer

    def to_host(self, tensor):
        return _on(self.memory[tensor.untyped_storage()._cdata][1], tensor, "cpu") if _there(tensor) else tensor

    def to_device(self, tensor, known):
        if tensor.dtype is torch.float64 and not self.has_float64:
            raise TypeError("This device has no float64.")
        host = tensor.untyped_storage()
        if host._cdata not in known:
            known[host._cdata] = storage = torch.UntypedStorage(host.nbytes(), device=DEVICE)
            self.memory[storage._cdata] = storage, host
            self.allocated += host.nbytes()
        return _on(known[host._cdata], tensor, DEVICE)

    @contextlib.contextmanager
    def _own_generator(self):
        outer = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(outer)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = _tensors((args, kwargs))
        there, asked = [x for x in given if _there(x)], kwargs.get("device")
        if not there and asked != DEVICE:
            return operation(*args, **kwargs)
        to_host = _crosses(operation, args, kwargs) and _there(args[operation is aten.copy_.default])
        if operation in READS or _is_masked(operation, args) or to_host:
            self.reads += 1
            if self.is_silent:
                raise RuntimeError(f"{operation} reads the device on the host.")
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
        with self._own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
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
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and _there(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(x) if isinstance(x, list) else x for x in index), *args[2:]
        if function is torch.Tensor.__setitem__ and _there(args[0]) and isinstance(args[2], int | float):
            args = *args[:2], args[0].new_full((), args[2])
        return function(*args, **kwargs)


def _refuse_unpickling():
    raise RuntimeError("A tensor of the device cannot be unpickled in a process that has none.")


@contextlib.contextmanager
def second_device(has_float64=True):
    """Without `has_float64` it stands for Apple's GPU, and has no graphs. Yields the `Device`."""
    device, seed, reduce = Device(has_float64), torch.manual_seed, torch.Tensor.__reduce_ex__

    def seed_all(number):
        device.generator.manual_seed(number)
        return seed(number)

    def autocast_on_host(self, device_type, *args, start=torch.autocast.__init__, **kwargs):
        start(self, "cpu" if device_type == device.name else device_type, *args, **kwargs)

    def pickled(tensor, protocol):
        return (_refuse_unpickling, ()) if _there(tensor) else reduce(tensor, protocol)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        stack.enter_context(mock.patch.object(torch, "manual_seed", seed_all))
        stack.enter_context(mock.patch.object(torch.Tensor, "__reduce_ex__", pickled))
        stack.enter_context(mock.patch("canter.envs.seeding._device_generators", return_value=[device.generator]))
        # torch has no autocast for "meta", and the operations run on the CPU.
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_host))
        if has_float64:
            stack.enter_context(mock.patch.dict(graphs.RECORDERS, meta=Emulator))
        else:
            stack.enter_context(mock.patch.object(moments, "_WITHOUT_FLOAT64", {"meta"}))
        with device, _Constructors():
            yield device


class Tape(TorchDispatchMode):
    """It refuses what a capture does. On the emulated device that is also any copy from or to the host."""

    def __init__(self, on_device=False):
        super().__init__()
        self.operations, self.on_device = [], on_device
        self.on_host = []  # Tensors that the device's operations read there, with their values.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        is_there = not self.on_device or any(map(_there, given)) or kwargs.get("device") == DEVICE
        from_host = operation is aten.lift_fresh.default and args[0].ndim
        if is_there and (
            operation in READS or from_host or _is_masked(operation, args) or _crosses(operation, args, kwargs)
        ):
            raise RuntimeError(f"{operation} cannot be captured.")
        result = operation(*args, **kwargs)
        if is_there:  # Work on the host is not replayed.
            self.operations.append((operation, args, kwargs, result))
            self.on_host += [(x, x.clone()) for x in given if self.on_device and not _there(x)]
        elif operation._schema.is_mutable or torch.Tag.nondeterministic_seeded in operation.tags:
            raise RuntimeError(f"{operation} works on the host, and would not be replayed.")
        return result

    @torch.no_grad()
    def replay(self):
        if not all(torch.equal(now, then) for now, then in self.on_host):
            raise RuntimeError("A tensor on the host has changed, and a graph holds the value that it had.")
        for operation, args, kwargs, result in self.operations:
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                continue
            for held, fresh in zip(_tensors(result), _tensors(operation(*args, **kwargs)), strict=True):
                if held.untyped_storage()._cdata != fresh.untyped_storage()._cdata:
                    held.data.copy_(fresh)


class Emulator:
    """Stands in for `graphs.CudaRecorder`. `alive` has the graphs that have not been freed."""

    replays, alive = 0, weakref.WeakSet()

    def __init__(self, device):
        self._on_device = torch.device(device) == DEVICE

    def warm(self, work):
        if self._on_device:  # As on a GPU, where it may still set things up.
            return work()
        with Tape():
            return work()

    def record(self, work):
        before = len(Emulator.alive)
        with Tape(self._on_device) as tape, _watching_gradient_nodes():
            result = work()
            if gc.isenabled():  # It may run at any time.
                gc.collect()
        if len(Emulator.alive) < before:
            raise RuntimeError("A graph was freed during a capture.")
        Emulator.alive.add(tape)
        already_run = [True]  # Recording here does the work, so the first replay has nothing left to do.

        def replay():
            Emulator.replays += 1
            already_run.pop() if already_run else tape.replay()

        return replay, result


@contextlib.contextmanager
def _watching_gradient_nodes():
    """A node that was made outside the capture belongs to another stream, unless torch has been told to move it."""
    run = torch.autograd.graph._engine_run_backward

    def checked(roots, *args, **kwargs):
        waiting, seen = [root.grad_fn for root in roots if isinstance(root, torch.Tensor)], set()
        while waiting and not cuda.overrides_stale_streams():
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
                if node.metadata.get("outside"):
                    raise RuntimeError("A captured backward pass has reached a node of another stream.")
        return run(roots, *args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", checked):
        yield


def mark_outside(loss):
    """Note that the gradient nodes that `loss` keeps alive were made on the default stream."""
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None:
            node.metadata["outside"] = type(node).__name__ == "AccumulateGrad"
            waiting += [parent for parent, _ in node.next_functions]
