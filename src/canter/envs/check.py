"""Comparing what an env returns with its specs."""

import torch

from canter.data.keys import Key, Leaves
from canter.data.non_tensor import NonTensor
from canter.data.specs import TensorSpec


def mismatches(
    leaves: Leaves, specs: dict[Key, TensorSpec], leading: tuple[int, ...], check_dtype: bool, call: str
) -> list[str]:
    faults = {key: _fault(value, specs.get(key), leading, check_dtype) for key, value in leaves.items()}
    return [f"{key!r} from {call} {fault}" for key, fault in faults.items() if fault]


def _fault(value: object, spec: TensorSpec | None, leading: tuple[int, ...], check_dtype: bool) -> str | None:
    if spec is None:
        return "is in no spec."
    if isinstance(spec, NonTensor):
        return None if spec.is_in(value) else "is a tensor, but its spec is NonTensor."
    if not isinstance(value, torch.Tensor):
        return f"is not a tensor, but its spec is {spec}."
    if value.shape != leading + spec.shape:
        return f"has shape {list(value.shape)}, but its spec has {list(leading + spec.shape)}."
    if check_dtype and value.dtype != spec.dtype:
        return f"has dtype {value.dtype}, but its spec has {spec.dtype}."
    if not spec.is_in(value.to(spec.device, spec.dtype)):
        return f"has values from {value.min().item():g} to {value.max().item():g}, outside {spec}."
    return None
