"""The work around a dense layer's matrix product, in one pass over float32 [rows, width] arrays."""

import numpy as np

from canter.kernels.jit import kernel

IDENTITY, TANH, RELU = range(3)

f32 = np.float32
_SUMS = {"contract", "reassoc"}  # Lets reductions use vector registers.


@kernel(inline="always")
def _tanh(x: np.float32) -> np.float32:
    """A minimax rational fit on [-8, 8], within 4e-7 of tanh. Unlike libm's, it vectorises."""
    x = f32(8) if x > f32(8) else x
    x = f32(-8) if x < f32(-8) else x
    u = x * x
    p = ((f32(1.529246657e-8) * u + f32(2.193912769e-5)) * u + f32(3.574313511e-3)) * u + f32(0.1344679547)
    q = ((f32(8.547696492e-7) * u + f32(3.415718929e-4)) * u + f32(2.61748045e-2)) * u + f32(0.4678012478)
    y = x * (p * u + f32(1)) / (q * u + f32(1))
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
def activation_backward(grad: np.ndarray, y: np.ndarray, activation: int) -> np.ndarray:
    """Take `grad` back through the activation that gave `y`, in place. Returns the bias's gradient."""
    total = np.zeros(grad.shape[1], np.float32)
    for i in range(grad.shape[0]):
        g, out = grad[i], y[i]
        if activation == TANH:
            for j in range(len(g)):
                g[j] *= f32(1) - out[j] * out[j]
        elif activation == RELU:
            for j in range(len(g)):
                passed = g[j]
                g[j] = f32(0) if out[j] <= f32(0) else passed
        for j in range(len(g)):
            total[j] += g[j]
    return total


@kernel(fastmath=_SUMS)
def _product(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    z = np.empty((x.shape[0], weight.shape[0]), np.float32)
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
    return z


@kernel
def small_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: int) -> np.ndarray:
    """A whole layer, for batches so small that calling BLAS costs more than the product."""
    z = _product(x, weight)
    bias_activate(z, bias, activation)
    return z
