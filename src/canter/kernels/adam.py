"""Gradient clipping and Adam over flat float32 arrays."""

import numpy as np

from canter.kernels.jit import kernel

f32 = np.float32


@kernel(fastmath={"contract", "reassoc"})
def _norm(grad: np.ndarray) -> float:
    total = 0.0
    for i in range(len(grad)):
        total += np.float64(grad[i]) ** 2
    return np.sqrt(total)


@kernel
def adam_step(
    state: np.ndarray,
    bounds: np.ndarray,
    steps: np.ndarray,
    active: np.ndarray,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    max_norm: float,
) -> float:
    """One step on each active segment. Returns the gradient's norm before clipping.

    The rows of `state` are parameters, gradients, first moments and second moments. Segment s is
    `bounds[s]:bounds[s + 1]` and has taken `steps[s]` steps.
    """
    norm = _norm(state[1])
    ratio = max_norm / (norm + 1e-6)
    clip = f32(1.0 if ratio > 1.0 or max_norm == np.inf else ratio)
    gain1, gain2, floor, tiny = f32(1 - beta1), f32(1 - beta2), f32(eps), f32(1e-36)
    for s in range(len(steps)):
        if not active[s]:
            continue
        steps[s] += 1
        rate = f32(lr / (1 - beta1 ** np.float64(steps[s])))
        unbias = f32(1 / np.sqrt(1 - beta2 ** np.float64(steps[s])))
        low, high = bounds[s], bounds[s + 1]
        param, grad, mean, square = (
            state[0, low:high],
            state[1, low:high],
            state[2, low:high],
            state[3, low:high],
        )
        for i in range(len(param)):
            g = grad[i] * clip
            m = mean[i] + gain1 * (g - mean[i])
            v = square[i] + gain2 * (g * g - square[i])
            # The moments of a dead unit decay into subnormal numbers, which some processors crawl on.
            mean[i] = m = f32(0) if abs(m) < tiny else m
            square[i] = v = f32(0) if v < tiny else v
            param[i] -= rate * m / (np.sqrt(v) * unbias + floor)
    return norm
