"""Watching a recording's calls of torch's Python functions, for what never reaches the dispatcher."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.graphs.tape import Recorder, tensors_in

# Each hands a tensor's values to code that a replay would not run.
_ESCAPES = {"numpy", "__array__", "tolist", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "apply_", "map_"}
_HOOKS = {"register_hook", "retain_grad"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"}


class Calls(TorchFunctionMode):
    """`scalars` are float64 tensors that stand for Python floats. They are made to act as those would."""

    def __init__(self, recorder: Recorder, scalars: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._recorder, self.scalars = recorder, {id(scalar): scalar for scalar in scalars}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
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
        if self.scalars and not self.scalars.keys().isdisjoint(map(id, tensors_in([*args, *kwargs.values()]))):
            return self._with_scalars(function, name, list(args), kwargs)
        return function(*args, **kwargs)

    def _with_scalars(
        self, function: Callable[..., object], name: str, args: list[object], kwargs: dict[str, object]
    ) -> object:
        others = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if id(tensor) not in self.scalars]
        plain = name.strip("_").removeprefix("i" if name.startswith("__i") else "")
        if not others and (plain in _ARITHMETIC or plain.removeprefix("r") in _ARITHMETIC):
            # Never in place: `x *= 2` makes a new float.
            result = (function if plain not in _ARITHMETIC else getattr(Tensor, f"__{plain}__", function))(*args)
            if isinstance(result, Tensor) and result.is_floating_point():
                self.scalars[id(result)] = result
            return result
        if plain in ("float", "bool", "int", "index", "item"):
            return function(*args, **kwargs)
        dtype = next((x.dtype for x in others if x.is_floating_point()), torch.get_default_dtype())

        def cast(value: object) -> object:
            return self.scalars[id(value)].to(dtype) if id(value) in self.scalars else value

        # Where torch takes only a number, it would read the tensor. These are the usual such places.
        factor = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(plain, "")
        if id(kwargs.get(factor)) in self.scalars and isinstance(args[1], Tensor | int | float):
            args[1] = self.scalars[id(kwargs.pop(factor))].to(dtype) * args[1]
        if plain in ("clamp", "clip"):
            args = [torch.tensor(x, dtype=dtype) if isinstance(x, int | float) else x for x in args]
            kwargs = {
                key: torch.tensor(x, dtype=dtype) if isinstance(x, int | float) else x for key, x in kwargs.items()
            }
        if plain in ("full", "full_like", "new_full") and id(args[-1]) in self.scalars:
            ones = function(*args[:-1], 1.0, **kwargs)
            assert isinstance(ones, Tensor)
            return ones.fill_(self.scalars[id(args[-1])])
        return function(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As on a GPU. On the CPU, torch reads the least and the greatest index in Python to check them."""
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)
