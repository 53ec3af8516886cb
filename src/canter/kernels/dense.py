"""Dense layers, with bias and activation in one pass, on float32 [rows, width] arrays."""

import numpy as np

from canter.kernels.jit import kernel
from canter.kernels.matmul import COLUMNS, copy_into, matmul

IDENTITY, TANH, RELU = range(3)

# Of tanh(x) / x, in falling powers of x squared. Both end in 1.
TANH_NUMERATOR = (1.529246657e-8, 2.193912769e-5, 3.574313511e-3, 0.1344679547)
TANH_DENOMINATOR = (8.547696492e-7, 3.415718929e-4, 2.61748045e-2, 0.4678012478)

_BLOCK = 64

f32 = np.float32
_SUMS = {"contract", "reassoc"}  # Lets reductions use vector registers.


@kernel(inline="always")
def _tanh(x: np.float32) -> np.float32:
    """A minimax rational fit on [-8, 8], within 4e-7 of tanh. Unlike libm's, it vectorises."""
    x = f32(8) if x > f32(8) else x
    x = f32(-8) if x < f32(-8) else x
    u = x * x
    p, q = TANH_NUMERATOR, TANH_DENOMINATOR
    above = (((f32(p[0]) * u + f32(p[1])) * u + f32(p[2])) * u + f32(p[3])) * u + f32(1)
    below = (((f32(q[0]) * u + f32(q[1])) * u + f32(q[2])) * u + f32(q[3])) * u + f32(1)
    y = x * above / below
    y = f32(1) if y > f32(1) else y
    return f32(-1) if y < f32(-1) else y


@kernel
def bias_activate(z: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """z = activation(z + bias), in place."""
    for i in range(z.shape[0]):
        row = z[i]
        if activation == TANH:
            for j in range(len(row)):
                row[j] = _tanh(row[j] + bias[j])
        elif activation == RELU:
            for j in range(len(row)):
                value = row[j] + bias[j]
                row[j] = f32(0) if value < f32(0) else value
        else:
            for j in range(len(row)):
                row[j] += bias[j]


@kernel
def activation_backward(grad: np.ndarray, y: np.ndarray, activation: int, total: np.ndarray) -> None:
    """Take `grad` back through the activation that gave `y`, in place. `total` gets the bias's gradient."""
    total[:] = 0
    kept = np.empty(grad.shape[1] if activation == RELU else 0, np.float32)
    for i in range(grad.shape[0]):
        g, out = grad[i], y[i]
        if activation == TANH:
            for j in range(len(g)):
                g[j] *= f32(1) - out[j] * out[j]
        elif activation == RELU:
            # Done in place, this compiles to masked stores, which are several times slower on AMD's cores.
            for j in range(len(g)):
                passed = g[j]
                kept[j] = f32(0) if out[j] <= f32(0) else passed
            for j in range(len(g)):
                g[j] = kept[j]
        for j in range(len(g)):
            total[j] += g[j]


@kernel(fastmath=_SUMS)
def _dots(x: np.ndarray, weight: np.ndarray, z: np.ndarray) -> None:
    width = len(weight)
    for i in range(x.shape[0]):
        for j in range(0, width, 4):
            # Four outputs share each load of x. Past the end, the last one is simply repeated.
            j1, j2, j3 = min(j + 1, width - 1), min(j + 2, width - 1), min(j + 3, width - 1)
            row, w0, w1, w2, w3 = x[i], weight[j], weight[j1], weight[j2], weight[j3]
            z0 = z1 = z2 = z3 = f32(0)
            for k in range(len(row)):
                z0 += row[k] * w0[k]
                z1 += row[k] * w1[k]
                z2 += row[k] * w2[k]
                z3 += row[k] * w3[k]
            z[i, j], z[i, j1], z[i, j2], z[i, j3] = z0, z1, z2, z3


@kernel
def layer_forward(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: int, y: np.ndarray) -> None:
    """A whole layer that is too small for BLAS to pay."""
    # Tiles need enough outputs to fill them, and enough rows to repay transposing the weights.
    if len(weight) <= 4 or len(x) < 8 or (len(x) < 16 and weight.size > 1024 * len(x)):
        _dots(x, weight, y)
    else:
        matmul(x, copy_into(weight.T, np.empty(weight.shape[::-1], np.float32)), y)
    bias_activate(y, bias, activation)


@kernel
def without_zero_columns(grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that are not all zero, and their places. If that is most of them, `grad` and no places."""
    sizes = np.zeros(grad.shape[1], np.float32)
    for row in grad:
        for j in range(len(row)):
            sizes[j] += abs(row[j])
    places = np.flatnonzero(sizes)
    if not 0 < len(places) < 0.85 * len(sizes):
        return grad, places[:0]
    kept = np.empty((len(grad), len(places)), np.float32)
    for i in range(len(grad)):
        source, target = grad[i], kept[i]
        for j in range(len(places)):
            target[j] = source[np.uint64(places[j])]
    return kept, places


@kernel
def gradient_of_weight(grad: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    if x.shape[1] < COLUMNS <= grad.shape[1]:  # The transposed product fills its tiles.
        copy_into(matmul(x.T, grad, np.empty(out.shape[::-1], np.float32)).T, out)
    else:
        matmul(grad.T, x, out)


# The next two run a whole stack in one call. `flat` holds each layer's weight and then its bias, and
# `hidden` each hidden layer's output. Row i of `layers` is layer i's inputs, outputs and activation.


@kernel
def stack_forward(x: np.ndarray, flat: np.ndarray, layers: np.ndarray, hidden: np.ndarray, y: np.ndarray) -> None:
    rows, at, used = len(x), 0, 0
    for i in range(len(layers)):
        inputs, outputs, activation = layers[i]
        weight, bias = (
            flat[at : at + inputs * outputs],
            flat[at + inputs * outputs : at + (inputs + 1) * outputs],
        )
        out = y if i == len(layers) - 1 else hidden[used : used + rows * outputs].reshape(rows, outputs)
        layer_forward(x, weight.reshape(outputs, inputs), bias, activation, out)
        x, at, used = out, at + (inputs + 1) * outputs, used + rows * outputs


@kernel
def stack_backward(
    x: np.ndarray,
    flat: np.ndarray,
    layers: np.ndarray,
    hidden: np.ndarray,
    grad: np.ndarray,
    flat_grad: np.ndarray,
    x_grad: np.ndarray,
) -> None:
    """Fills `flat_grad` and `x_grad`, unless they are empty. The last layer has no activation."""
    flat_grad[:] = 0
    part = np.empty_like(flat)
    # A few rows at a time, so that the gradients on their way down stay in the nearest cache.
    for first in range(0, len(x), _BLOCK):
        last, end, used = min(first + _BLOCK, len(x)), len(flat), len(hidden)
        y = g = grad[first:last].copy()
        for i in range(len(layers) - 1, -1, -1):
            inputs, outputs, activation = layers[i]
            middle, start, used = end - outputs, end - (inputs + 1) * outputs, used - len(x) * inputs
            h = hidden[used + first * inputs : used + last * inputs].reshape(-1, inputs) if i else x[first:last]
            activation_backward(g, y, activation, part[middle:end])
            if len(flat_grad):
                gradient_of_weight(g, h, part[start:middle].reshape(outputs, inputs))
            if i or len(x_grad):
                g = matmul(
                    g, flat[start:middle].reshape(outputs, inputs), np.empty_like(h) if i else x_grad[first:last]
                )
            y, end = h, start
        for j in range(len(flat_grad)):
            flat_grad[j] += part[j]
