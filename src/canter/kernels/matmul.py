"""A float32 matrix product for matrices that fit in cache.

At these sizes BLAS spends as long on dispatch and packing as on arithmetic, and far longer on the
thin first and last layers of a policy.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from canter.kernels.jit import kernel

ROWS, COLUMNS = 4, 16  # A tile of the result that stays in vector registers while it is summed.


@intrinsic
def _tile(typing: Any, a: Any, b: Any, out: Any, row: Any, column: Any) -> Any:
    """out[row : row + ROWS, column : column + COLUMNS], with rows past the end repeating the last.

    Written in LLVM's vector types, because its vectoriser does not keep a tile in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = signature.args[:3]
        arrays = [
            context.make_array(kind)(context, builder, value) for kind, value in zip(kinds, arguments, strict=False)
        ]
        first, column = arguments[3:]
        vector = ir.VectorType(ir.FloatType(), COLUMNS)
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), COLUMNS), None)

        def address(which: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[which], arrays[which], index)

        def vector_at(which: int, *index: Any) -> Any:
            return builder.bitcast(address(which, *index), vector.as_pointer())

        height, depth = cgutils.unpack_tuple(builder, arrays[0].shape)
        last = builder.sub(height, height.type(1))
        rows = [builder.add(first, first.type(i)) for i in range(ROWS)]
        rows = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in rows]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(vector_at(1, loop.index, column), align=4)
            for i, total in zip(rows, sums, strict=True):
                left = builder.load(address(0, i, loop.index))
                left = builder.insert_element(ir.Constant(vector, None), left, ir.IntType(32)(0))
                product = builder.fmul(builder.shuffle_vector(left, left, zeros), right, flags=("contract",))
                builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)
        for i, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), vector_at(2, i, column), align=4)

    return types.void(a, b, out, types.intp, types.intp), generate


@kernel
def copy_into(source: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy the columns that both arrays have."""
    for i in range(len(source)):
        for j in range(min(out.shape[1], source.shape[1])):
            out[i, j] = source[i, j]
    return out


@kernel
def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """out = a @ b, for `a` of any strides and contiguous `b` and `out`. The caller checks the shapes."""
    padded = -(-b.shape[1] // COLUMNS) * COLUMNS
    whole = padded == b.shape[1]
    right = b if whole else copy_into(b, np.zeros((len(b), padded), np.float32))
    tiles = out if whole else np.empty((len(a), padded), np.float32)
    for row in range(0, len(a), ROWS):
        for column in range(0, padded, COLUMNS):
            _tile(a, right, tiles, row, column)
    return out if whole else copy_into(tiles, out)
