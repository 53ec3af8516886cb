"""Comparing what an env returns with its specs."""

import contextlib
from typing import Protocol

import torch
from tensordict import TensorDictBase

from canter.data.keys import Key, Leaves, inside, leaves_of
from canter.data.non_tensor import NonTensor
from canter.data.specs import TensorSpec
from canter.envs.seeding import keeping_torch_generators
from canter.envs.spec_set import Layout

_CHECKED_STEPS = 3


class Checked(Protocol):
    """As much of an `EnvBase` as a check needs."""

    batch_size: torch.Size

    @property
    def row_layout(self) -> Layout: ...
    def set_seed(self, seed: int) -> object: ...
    def reset(self, tensordict: TensorDictBase | None) -> TensorDictBase: ...
    def rand_step(self, tensordict: TensorDictBase) -> TensorDictBase: ...
    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase: ...


def check_env_specs(
    env: Checked, *, check_dtype: bool = True, seed: int | None = None, tensordict: TensorDictBase | None = None
) -> None:
    """Take a few random steps in `env`, and raise an AssertionError that lists each key at odds with the specs.

    Dtypes count unless `check_dtype` is False. `seed` goes to the env, and leaves torch's generator as it was.
    `tensordict` is passed to `reset`, and gives an env that is not batch-locked its batch size.
    """
    with contextlib.nullcontext() if seed is None else keeping_torch_generators():
        if seed is not None:
            env.set_seed(seed)
        try:
            problems = _spec_problems(env, tensordict, check_dtype)
        except (KeyError, ValueError) as error:
            raise AssertionError(f"The env does not match its specs: {error.args[0]}") from error
    if problems:
        raise AssertionError("\n  ".join(["The env does not match its specs:", *problems]))


def _spec_problems(env: Checked, given: TensorDictBase | None, check_dtype: bool) -> list[str]:
    layout, data = env.row_layout, env.reset(None if given is None else given.copy())
    leading = tuple(data.batch_size[: data.ndim - len(env.batch_size)])
    from_user = set() if given is None else leaves_of(given).keys() - layout.after_reset.keys()
    returned = {key: value for key, value in leaves_of(data).items() if key not in from_user}
    problems = mismatches(returned, layout.leaves("state", "observation", "done"), leading, check_dtype, "reset")
    specs = layout.leaves("state", "observation", "reward", "done")
    for _ in range(_CHECKED_STEPS):
        data = env.rand_step(data)
        problems += mismatches(inside(leaves_of(data), "next"), specs, leading, check_dtype, "step")
        if problems or data["next", "done"].any():
            break
        data = env.step_mdp(data)
    return problems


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
