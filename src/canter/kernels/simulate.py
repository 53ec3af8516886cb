"""Running one env's `reset` and `step` over a batch, and the envs that are shipped that way.

They share a file because Numba's cache is renewed only when the file of the outermost function changes.
"""

import functools
import math
from collections.abc import Callable

import numba
import numpy as np
from numba.experimental import structref
from numba.extending import register_jitable

from canter.kernels.jit import kernel

Array = np.ndarray
CompileError = numba.core.errors.NumbaError
_inlined = register_jitable(error_model="numpy", fastmath={"contract"}, forceinline=True)


@structref.register
class _HeldType(numba.types.StructRef):
    pass


class _Held(structref.StructRefProxy):
    pass


structref.define_proxy(_Held, _HeldType, ["rng"])


@kernel
def hold(rng: np.random.Generator) -> _Held:
    """The generator in Numba's own form. Converting it at every call takes longer than stepping 1,000 envs."""
    return _Held(rng)


@functools.lru_cache(maxsize=32)
def batched(
    reset: Callable[..., None], step: Callable[..., tuple[float, bool]]
) -> tuple[Callable[..., None], Callable[..., None]]:
    """Kernels that reset the rows under a mask, and step every row. Arrays start with the batch."""
    if reset.__module__ == step.__module__ == __name__:
        compiled = kernel
    else:
        # A user's functions may change between runs, and a slip in an index must not corrupt memory.
        compiled = functools.partial(numba.njit, nogil=True, error_model="numpy", boundscheck=True)
        reset, step = (compiled(getattr(function, "py_func", function)) for function in (reset, step))

    def reset_rows(mask: Array, state: Array, age: Array, observation: Array, held: _Held) -> None:
        rng = held.rng
        for i in range(len(state)):
            if mask[i]:
                state[i], age[i] = 0, 0
                reset(state[i], observation[i], rng)

    def step_rows(
        state: Array,
        age: Array,
        action: Array,
        observation: Array,
        reward: Array,
        flags: Array,
        limit: int,
        held: _Held,
    ) -> None:
        rng = held.rng
        for i in range(len(state)):
            reward[i], terminated = step(state[i], action[i], observation[i], rng)
            age[i] += 1
            truncated = age[i] >= limit
            flags[0, i], flags[1, i], flags[2, i] = terminated or truncated, terminated, truncated

    return compiled(reset_rows), compiled(step_rows)


@kernel
def all_below(choices: Array, count: int) -> bool:
    """Whether every value of a flat array is from 0 up to, but not including, `count`."""
    strays = 0
    for choice in choices:
        strays += (choice < 0) | (choice >= count)
    return strays == 0


# CartPole, by Barto, Sutton and Anderson (1983). The state is x, its rate, the pole's angle and its rate.
_GRAVITY, _CART_MASS, _POLE_MASS, _HALF_POLE, _PUSH, _CART_DT = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)


@_inlined
def _sin_cos(x: float) -> tuple[float, float]:
    """libm's would take most of a step. Near upright, their series are as exact after a few terms."""
    if abs(x) > 0.3:
        return math.sin(x), math.cos(x)
    z = -x * x
    sin = 1 + z * (1 / 6 + z * (1 / 120 + z * (1 / 5040 + z * (1 / 362880 + z * (1 / 39916800)))))
    cos = 1 + z * (1 / 2 + z * (1 / 24 + z * (1 / 720 + z * (1 / 40320 + z * (1 / 3628800 + z * (1 / 479001600))))))
    return x * sin, cos


@_inlined
def cartpole_reset(state: Array, observation: Array, rng: np.random.Generator) -> None:
    for i in range(4):
        observation[i] = state[i] = rng.uniform(-0.05, 0.05)


@_inlined
def cartpole_step(state: Array, action: int, observation: Array, rng: np.random.Generator) -> tuple[float, bool]:
    x, speed, angle, spin = state[0], state[1], state[2], state[3]
    (sin, cos), mass = _sin_cos(angle), _CART_MASS + _POLE_MASS
    drive = (_PUSH * (2 * action - 1) + _POLE_MASS * _HALF_POLE * spin * spin * sin) * (1 / mass)
    turning = (_GRAVITY * sin - cos * drive) / (_HALF_POLE * (4 / 3 - _POLE_MASS / mass * cos * cos))
    state[0], state[1] = (
        x + _CART_DT * speed,
        speed + _CART_DT * (drive - _POLE_MASS * _HALF_POLE / mass * turning * cos),
    )
    state[2], state[3] = angle + _CART_DT * spin, spin + _CART_DT * turning
    for i in range(4):
        observation[i] = state[i]
    return 1.0, (abs(state[0]) > TRACK_LIMIT) | (abs(state[2]) > ANGLE_LIMIT)


# Pendulum: a rod of unit mass and length under a gravity of 10. The state is its angle from upright, and the rate.
MAX_TORQUE, MAX_SPIN, _PENDULUM_DT = 2.0, 8.0, 0.05


@_inlined
def _show_pendulum(state: Array, observation: Array) -> None:
    observation[0], observation[1], observation[2] = math.cos(state[0]), math.sin(state[0]), state[1]


@_inlined
def pendulum_reset(state: Array, observation: Array, rng: np.random.Generator) -> None:
    state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)
    _show_pendulum(state, observation)


@_inlined
def pendulum_step(state: Array, action: Array, observation: Array, rng: np.random.Generator) -> tuple[float, bool]:
    angle, spin, torque = state[0], state[1], min(max(action[0], -MAX_TORQUE), MAX_TORQUE)
    cost = ((angle + math.pi) % (2 * math.pi) - math.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    state[1] = min(max(spin + (15 * math.sin(angle) + 3 * torque) * _PENDULUM_DT, -MAX_SPIN), MAX_SPIN)
    state[0] = angle + state[1] * _PENDULUM_DT
    _show_pendulum(state, observation)
    return -cost, False
