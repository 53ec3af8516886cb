"""Terms of policy losses, each with its derivative, in one pass over float32 arrays."""

import numpy as np

from canter.kernels.jit import kernel

f32 = np.float32


@kernel
def categorical_draw(logits: np.ndarray, race: np.ndarray) -> np.ndarray:
    """For each row, the choice with the largest probability / `race`, a draw from Exp(1)."""
    choices = np.zeros(len(logits), np.int64)
    for i in range(len(logits)):
        top, best = logits[i].max(), f32(-1)
        for j in range(logits.shape[1]):
            score = np.exp(logits[i, j] - top) / race[i, j]
            if score > best:
                choices[i], best = j, score
    return choices


@kernel
def categorical_log_prob(logits: np.ndarray, choices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log softmax(logits)[choice] for each row, and its derivative by the logits."""
    rows, options = logits.shape
    log_probs, slopes = np.empty(rows, np.float32), np.empty_like(logits)
    for i in range(rows):
        choice, top, total = choices[i], logits[i, 0], f32(0)
        if not 0 <= choice < options:
            raise IndexError("An action is not one of the distribution's choices.")
        for j in range(1, options):
            top = max(top, logits[i, j])
        for j in range(options):
            slopes[i, j] = np.exp(logits[i, j] - top)
            total += slopes[i, j]
        for j in range(options):
            slopes[i, j] = f32(j == choice) - slopes[i, j] / total
        log_probs[i] = logits[i, choice] - top - np.log(total)
    return log_probs, slopes


@kernel
def mean_clipped_surrogate(
    log_prob: np.ndarray, stored: np.ndarray, advantage: np.ndarray, epsilon: np.ndarray, standardise: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of PPO's clipped surrogate over 1-D arrays, and its derivative by `log_prob`."""
    count = len(log_prob)
    centre, scale = 0.0, 1.0
    if standardise and count > 1:
        spread = 0.0
        for i in range(count):
            centre += advantage[i] / count
        for i in range(count):
            spread += (advantage[i] - centre) ** 2
        scale = 1 / max(np.sqrt(spread / (count - 1)), 1e-6)
    low, high = max(1.0 - epsilon[()], 0.0), 1.0 + epsilon[()]
    total, slopes = 0.0, np.empty(count, np.float32)
    for i in range(count):
        gain, ratio = (advantage[i] - centre) * scale, np.exp(log_prob[i] - stored[i])
        held = high if gain >= 0 and ratio > high else low if gain < 0 and ratio < low else ratio
        total -= gain * held
        slopes[i] = -gain * ratio / count if held == ratio else 0.0
    return np.full((), total / count, np.float32), slopes


@kernel
def mean_squared_error(value: np.ndarray, target: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """weight * mean((value - target)^2) over 2-D arrays, and its derivative by `value`."""
    total, slopes, share = 0.0, np.empty(value.shape, np.float32), weight / value.size
    for i in range(value.shape[0]):
        for j in range(value.shape[1]):
            error = value[i, j] - target[i, j]
            total += error * error
            slopes[i, j] = 2 * share * error
    return np.full((), total * share, np.float32), slopes
