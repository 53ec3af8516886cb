"""Checking that an env does what its specs say."""

from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from canter.data.keys import Key, Leaves, inside, leaves_of
from canter.data.non_tensor import NonTensor

if TYPE_CHECKING:
    from canter.envs.base import EnvBase

_STEPS = 3


def check_env_specs(
    env: "EnvBase",
    *,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
) -> None:
    """Take a few random steps, and raise an AssertionError that lists each key at odds with the specs.

    `tensordict` is passed to `reset`, and gives an env that is not batch-locked its batch size.
    """
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            env.set_seed(seed)
        try:
            problems = _run(env, tensordict, check_dtype)
        except (KeyError, ValueError) as error:
            raise AssertionError(f"The env does not match its specs: {error.args[0]}") from error
    if problems:
        raise AssertionError("\n  ".join(["The env does not match its specs:", *problems]))


def _run(env: "EnvBase", given: TensorDictBase | None, check_dtype: bool) -> list[str]:
    layout = env._layout
    data = env.reset(given)
    leading, state = env._leading(data.batch_size), layout.leaves("state")
    from_user = {} if given is None else leaves_of(given)
    returned = {
        key: value for key, value in leaves_of(data).items() if key not in from_user or key in layout.after_reset
    }
    problems = _compare(returned, {**state, **layout.leaves("observation", "done")}, leading, check_dtype, "reset")
    for _ in range(_STEPS):
        data = env.rand_step(data)
        specs = {**state, **layout.leaves("observation", "reward", "done")}
        problems += _compare(inside(leaves_of(data), "next"), specs, leading, check_dtype, "step")
        if problems or data["next", "done"].any():
            break
        data = env.step_mdp(data)
    return problems


def _compare(leaves: Leaves, specs: dict[Key, Any], leading: tuple[int, ...], dtypes: bool, call: str) -> list[str]:
    faults = {key: _fault(value, specs.get(key), leading, dtypes) for key, value in leaves.items()}
    return [f"{key!r} from {call} {fault}" for key, fault in faults.items() if fault]


def _fault(value: Any, spec: Any, leading: tuple[int, ...], check_dtype: bool) -> str | None:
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
