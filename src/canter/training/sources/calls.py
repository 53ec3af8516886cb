"""Calling a method of the user's own envs, beneath whatever Canter has put around them."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import cloudpickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from canter.envs import EnvBase, GymWrapper, PettingZooWrapper, SerialEnv, TransformedEnv
from canter.envs.libs.normalizers import layers_of
from canter.errors import InputError, suggest


def _layers(env: EnvBase) -> list[object]:
    if isinstance(env, GymWrapper):
        return [*layers_of(env._env), env]
    return [env._env, env._env.unwrapped, env] if isinstance(env, PettingZooWrapper) else [env]


def method_of(env: EnvBase, name: str) -> Callable[..., object] | None:
    """That of the first env of a batch, if it has one."""
    if isinstance(env, SerialEnv) or (isinstance(env, TransformedEnv) and not hasattr(type(env), name)):
        return method_of(env.envs[0] if isinstance(env, SerialEnv) else env.base_env, name)
    for layer in _layers(env):
        if callable(found := getattr(layer, name, None)):
            return cast(Callable[..., object], found)
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            # An exception in another process would end it, so the first env of those is made once more here.
            first = layer.envs[0] if isinstance(layer, SyncVectorEnv) else layer.env_fns[0]()
            return cast(Callable[..., object], first.get_wrapper_attr(name))
    return None


def call_each(env: EnvBase, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """One result for each env of a batch, or one for a simulator that is a batch itself."""
    if isinstance(env, SerialEnv):
        return [result for member in env.envs for result in call_each(member, name, args, kwargs)]
    if isinstance(env, TransformedEnv) and not hasattr(type(env), name):
        return call_each(env.base_env, name, args, kwargs)
    layers = _layers(env)
    for layer in layers:
        if hasattr(layer, name):
            if callable(found := getattr(layer, name)):
                return [found(*args, **kwargs)]
            if args or kwargs:
                raise InputError(f"The env's {name} is no method. To set it, give the env a method that does.")
            return [found]
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            return list(layer.call(name, *args, **kwargs))
    known = [each for layer in layers[:-1] or layers for each in dir(layer) if not each.startswith("_")]
    raise InputError(f"The env has no {name!r} to call. {suggest(name, dict.fromkeys(known))}".rstrip())


def call_or_catch(env: EnvBase, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bytes:
    """For a worker: the results, or the exception, as a pickle."""
    try:
        return cloudpickle.dumps(call_each(env, name, args, kwargs))
    except Exception as error:
        return cloudpickle.dumps(error)
