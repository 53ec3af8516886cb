"""Watching a recording's calls of torch's Python functions, for what never reaches the dispatcher."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

import torch
from torch import Tensor
from torch.optim.optimizer import _get_value
from torch.overrides import TorchFunctionMode

from canter.graphs.tape import Recorder, tensors_in

# Each hands a tensor's values to code that a replay would not run.
_ESCAPES = {"numpy", "__array__", "tolist", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "apply_", "map_"}
_HOOKS = {"register_hook", "retain_grad"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Calls(TorchFunctionMode):
    """`floats` are float64 tensors that stand for the Python floats in these places of the arguments.

    They are made to act as those would. `read` gathers the places of those whose value Python needed after all.
    """

    def __init__(self, recorder: Recorder, floats: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._recorder, self.read = recorder, set[int]()
        self._scalars = {id(own): (own, {place}) for place, own in floats.items()}

    def places_in(self, values: Sequence[object]) -> set[int]:
        """Of the floats that any of these was worked out from."""
        return {place for x in tensors_in(values) if id(x) in self._scalars for place in self._scalars[id(x)][1]}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        refusals = self._recorder.refusals
        if name == "item" and _reads_step_count(sys._getframe(1)):
            count = tensors_in(args)[0].to(torch.float64, copy=True).reshape(())
            self._scalars[id(count)] = count, set()
            return count
        if name in _ESCAPES:
            self._recorder.refuse(f"Tensor.{name} reads a tensor's values in Python")
        elif name in _HOOKS:
            self._recorder.refuse(f"Tensor.{name} asks for work in Python during the backward pass")
        elif name == "__set__" and getattr(getattr(function, "__self__", None), "__name__", "") == "data":
            self._recorder.refuse("it assigns to a tensor's .data, where a graph needs a change in place")
        elif name == "one_hot":
            function = _one_hot
        elif name == "lstm":  # oneDNN's kernel would hide the cell, and has a workspace that cannot be copied.
            with torch.backends.mkldnn.flags(False, None, None, None):
                return function(*args, **kwargs)
        result = self._call(function, name, list(args), kwargs)
        if self._recorder.refusals > refusals:
            self.read |= self.places_in([*args, *kwargs.values()])
        return result

    def _call(
        self, function: Callable[..., object], name: str, args: list[object], kwargs: dict[str, object]
    ) -> object:
        plain = name.strip("_").removeprefix("i" if name.startswith("__i") else "")
        # Where torch takes only a number, it would read a tensor. These are the usual such places.
        factor = kwargs.get(_FACTORS.get(plain, ""))
        if isinstance(factor, Tensor) and not factor.ndim and len(args) > 1 and isinstance(args[1], Tensor):
            del kwargs[_FACTORS[plain]]
            args[1] = args[1] * factor.detach().to(_factor_dtype(args[1], factor))
        given = tensors_in([*args, *kwargs.values()]) if self._scalars else []
        others = [tensor for tensor in given if id(tensor) not in self._scalars]
        if len(others) == len(given) or plain in ("float", "bool", "int", "index", "item"):
            return function(*args, **kwargs)
        if plain.startswith("foreach_") and hasattr(Tensor, name.removeprefix("_foreach_")):
            return self._each(name.removeprefix("_foreach_"), args, kwargs)
        is_arithmetic = plain in _ARITHMETIC or plain.removeprefix("r") in _ARITHMETIC
        if is_arithmetic and not others:
            # Never in place: `x *= 2` makes a new float.
            result = (function if plain not in _ARITHMETIC else getattr(Tensor, f"__{plain}__", function))(*args)
            if isinstance(result, Tensor) and result.is_floating_point():
                self._scalars[id(result)] = result, self.places_in(args)
            return result
        dtype = next((x.dtype for x in others if x.is_floating_point()), torch.get_default_dtype())
        if is_arithmetic and dtype.itemsize < 4 and others[0].ndim:  # A half would not hold the number.
            dtype = torch.float32

        def cast(value: object) -> object:
            if plain in ("clamp", "clip") and isinstance(value, int | float):  # Its limits must be of one kind.
                return torch.tensor(value, dtype=dtype)
            return self._scalars[id(value)][0].to(dtype) if id(value) in self._scalars else value

        if plain in ("full", "full_like", "new_full") and id(kwargs.get("fill_value", args[-1])) in self._scalars:
            value = self._scalars[id(kwargs.pop("fill_value") if "fill_value" in kwargs else args.pop())][0]
            return tensors_in(function(*args, 1.0, **kwargs))[0].fill_(value)
        return function(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})

    def _each(self, method: str, args: list[object], kwargs: dict[str, object]) -> list[object]:
        """One of the `_foreach` functions, a tensor at a time."""
        results = []
        for i in range(len(tensors_in(args[0]))):
            own = [arg[i] if isinstance(arg, list | tuple) else arg for arg in args]
            results.append(self._call(getattr(Tensor, method), method, own, dict(kwargs)))
        return results


def _reads_step_count(caller: FrameType) -> bool:
    """torch's optimisers only do arithmetic on the number. With `foreach`, they need it where no tensor will do."""
    stepping = "" if caller.f_back is None else caller.f_back.f_code.co_name
    return caller.f_code is _get_value.__code__ and stepping.startswith("_single_tensor")


def _factor_dtype(tensor: Tensor, factor: Tensor) -> torch.dtype:
    """One with which their product has the dtype that it would with a Python number."""
    if not tensor.is_floating_point():
        return torch.get_default_dtype() if factor.is_floating_point() else tensor.dtype
    return factor.dtype if tensor.ndim else tensor.dtype


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As on a GPU. On the CPU, torch reads the least and the greatest index in Python to check them."""
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)
