"""What an env gets wrong of Gymnasium's interface, as one line that says what to change."""

import traceback
from collections.abc import Mapping

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from canter.errors import InputError

_STEP = "step must return (observation, reward, terminated, truncated, info)"
_OLD_STEP = f"{_STEP}. This one returns four values, as in old Gym: split its done into terminated and truncated."
_RESET = "reset must return (observation, info). Where there is nothing to tell, return observation, {}."
FAULTS = TypeError, ValueError, AssertionError, LookupError, AttributeError, NotImplementedError  # For `explain`.


def not_an_env(made: object) -> InputError:
    """For what is neither Gymnasium's nor Canter's."""
    kind, packages = type(made).__name__, {base.__module__.partition(".")[0] for base in type(made).__mro__}
    if "gym" in packages:
        return InputError(
            f"{kind} is an env of the old gym package, and Canter takes Gymnasium's. "
            "Import gymnasium in place of gym, or wrap the env in shimmy's GymV21CompatibilityV0 or its V26 twin."
        )
    if "stable_baselines3" in packages:
        return InputError(f"{kind} is a batch of Stable-Baselines3's. Pass the function that makes one of its envs.")
    if hasattr(made, "step") and hasattr(made, "reset"):
        return InputError(f"Expected a Gymnasium or Canter env, but {kind} is neither. Let it subclass gymnasium.Env.")
    hint = " Does the function end in a return?" if made is None else ""
    return InputError(f"Expected a Gymnasium or Canter env, but got a {kind}.{hint}")


def space_of(env: object, name: str) -> gymnasium.Space:
    space = getattr(env, name, None)
    if isinstance(space, gymnasium.Space):
        return space
    if type(space).__module__.partition(".")[0] == "gym":
        raise InputError(f"The env's {name} comes from the old gym package. Take it from gymnasium.spaces.")
    found = "is missing" if space is None else f"is a {type(space).__name__}"
    raise InputError(f"The env's {name} {found}. Set self.{name} to one of gymnasium.spaces in __init__.")


def reset(env: gymnasium.Env | VectorEnv, keywords: Mapping[str, object]) -> tuple[object, object]:
    """`env.reset`, held to its interface."""
    try:
        result = env.reset(**keywords)  # type: ignore[arg-type]
    except FAULTS as error:
        explain(error, "reset")
        raise
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | list | None):
        raise InputError(_RESET)
    return result[0], result[1]


def explain(error: Exception, method: str) -> None:
    """Raise in place of an `error` that a wrapper met in calling the env, and not the env in its own work."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = next(name for name in reversed(modules) if name.partition(".")[0] not in ("numpy", "functools"))
    if isinstance(error, InputError) or module.partition(".")[0] not in ("gymnasium", "canter"):
        return
    text = str(error)
    if "unexpected keyword argument 'seed'" in text or "unexpected keyword argument 'options'" in text:
        raise InputError(
            "reset must take a seed: write reset(self, *, seed=None, options=None), "
            "and call super().reset(seed=seed) in it."
        ) from error
    if "expected 5, got 4" in text:
        raise InputError(_OLD_STEP) from error
    if "unpack" in text:
        raise InputError(_RESET if method == "reset" or "expected 2" in text else f"{_STEP}: {text}.") from error
    if isinstance(error, NotImplementedError) and module == "gymnasium.core":
        raise InputError(f"The env has no {method} method of its own. Write one.") from error
    if module.endswith("passive_env_checker") or (module == "gymnasium.wrappers.common" and "space" in text):
        raise InputError(f"Gymnasium finds fault with the env: {' '.join(text.split())}") from error
    if module.startswith("gymnasium.vector."):
        raise InputError(
            f"What a member of the vector env returned from {method} does not fit ({error!r}). "
            "Run canter check on a single one."
        ) from error


def check_outcome(reward: object, terminated: object, truncated: object, info: object) -> None:
    """What a single env's step returned besides the observation."""
    if not isinstance(info, Mapping | None):
        raise InputError(f"{_STEP}, but its info is a {type(info).__name__}, not a dict.")
    for name, value, kind in (
        ("reward", reward, "number"),
        ("terminated", terminated, "bool"),
        ("truncated", truncated, "bool"),
    ):
        array = np.asarray(value)
        if array.size != 1:
            hint = " Weigh the rewards into one." * (name == "reward")
            raise InputError(f"step must return one {kind} as {name}, but gave shape {list(array.shape)}.{hint}")
        if array.dtype.kind not in "biuf" and (name == "reward" or value is not None):
            raise InputError(f"step must return a {kind} as {name}, but gave {value!r}.")
