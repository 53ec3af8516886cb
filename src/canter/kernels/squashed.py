"""Drawing from a normal squashed by tanh, and scoring the draw, on float32 [rows, width] arrays."""

import math

import numpy as np

from canter.kernels.jit import kernel

_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


@kernel
def squashed_draw(loc: np.ndarray, scale: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """tanh(loc + scale noise), and each row's log-density."""
    action, log_prob = np.empty(loc.shape, np.float32), np.empty(len(loc), np.float32)
    for i in range(loc.shape[0]):
        total = 0.0
        for j in range(loc.shape[1]):
            x = np.float64(loc[i, j] + scale[i, j] * noise[i, j])
            fall = np.exp(-2 * abs(x))
            action[i, j] = math.copysign((1 - fall) / (1 + fall), x)
            # 1 - tanh(x)^2 = 4 fall / (1 + fall)^2, whose logarithm stays exact where tanh has rounded to 1.
            total += 2 * abs(x) + np.log((1 + fall) ** 2 / scale[i, j]) - 0.5 * noise[i, j] ** 2 - _CONSTANT
        log_prob[i] = total
    return action, log_prob


@kernel
def squashed_draw_backward(
    scale: np.ndarray, noise: np.ndarray, action: np.ndarray, action_grad: np.ndarray, log_prob_grad: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients by `loc` and `scale`."""
    loc_grad, scale_grad = np.empty_like(action), np.empty_like(action)
    for i in range(action.shape[0]):
        for j in range(action.shape[1]):
            y = action[i, j]
            loc_grad[i, j] = action_grad[i, j] * (1 - y * y) + 2 * y * log_prob_grad[i]
            scale_grad[i, j] = loc_grad[i, j] * noise[i, j] - log_prob_grad[i] / scale[i, j]
    return loc_grad, scale_grad
