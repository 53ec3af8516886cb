"""The function for a matrix product: tiles whose totals stay in registers, and then the loop that follows it."""

import math
from collections.abc import Callable
from functools import partial

from canter.graphs.codegen import values
from canter.graphs.codegen.loops import Nest, views_of
from canter.graphs.codegen.writer import TYPES, Module, Value, Writer, integer
from canter.graphs.nodes import Product
from canter.graphs.views import View

_STAYS_IN_CACHE = 1 << 17  # Bytes.
_WORTH_A_THREAD = 1 << 21  # Multiply-adds.


def product_function(module: Module, product: Product) -> tuple[str, list[View]]:
    """A panel of the right matrix stays in cache while the rows of the left one go by. Threads share out the rows."""
    left, right, after = product.left, product.right, product.after
    (batch, m, k), n, element = left.shape, right.shape[2], TYPES[left.dtype]
    lanes = module.lanes * 4 // left.dtype.itemsize
    vectors = min(4 if module.registers >= 32 else 2, math.ceil(n / lanes))
    height, width = _tile_height(m, k, (module.registers - 2 - vectors) // vectors), vectors * lanes
    threads = max(1, min(module.threads, batch * m * n * k // _WORTH_A_THREAD, m // height))
    views = [view for view in views_of(after) if view != product.tile]
    writer = Writer(module)
    pointers = [writer.pointer(number) for number in range(len(views) + 2)]
    tile = writer.here(f"alloca [{height * width} x {element}], align 64", "ptr")
    first, last, is_last = _share(writer, m // height, height, threads)

    def one(entry: Value, row: Value, rows: int, column: Value, columns: int) -> None:
        def corner(pointer: Value, view: View, *indices: Value) -> Value:
            steps = list(zip((entry, *indices), view.strides, strict=True))
            return writer.address(pointer, steps, values.stored_as(view.dtype))

        def part(view: View) -> View:
            return view.laid_out((1, rows, columns), (0, width, 1) if view == product.tile else view.strides)

        a, b = corner(pointers[0], left, row, integer(0)), corner(pointers[1], right, integer(0), column)
        name = _tile_function(module, left, right, rows, columns, width)
        writer.here(f"call i64 @{name}({a}, {b}, {tile})", "i64")
        corners = {part(v): corner(p, v, row, column) for v, p in zip(views, pointers[2:], strict=True)}
        corners[part(product.tile)] = tile._replace(depth=writer.depth)
        Nest(writer, after.viewed((1, rows, columns), after.folded, part), corners).write()

    def down(body: Callable[[Value, int], None]) -> None:
        writer.loop(first, last, height, lambda row, _: body(row, height))
        if m % height:
            with writer.only_if(is_last):
                writer.loop(m - m % height, m, height, lambda row, _: body(row, m % height))

    def matrix(entry: Value, _: list[Value]) -> None:
        if m > 2 * k and k * n * left.dtype.itemsize <= _STAYS_IN_CACHE:  # The tall matrices then go by only once.
            down(lambda row, rows: writer.tiles(n, width, partial(one, entry, row, rows)))
        else:
            writer.tiles(n, width, lambda at, columns: down(lambda row, rows: one(entry, row, rows, at, columns)))

    writer.loop(0, batch, 1, matrix)
    name = writer.finish()
    return name if threads == 1 else _in_threads(module, name, threads), [left, right, *views]


def _tile_height(m: int, k: int, most: int) -> int:
    """A short product takes a height that leaves no rows over, and so less code. A long one wants the tallest."""
    most = min(most, 12, m)
    exact = [height for height in range(most, math.ceil(most * 2 / 3) - 1, -1) if m % height == 0]
    return exact[0] if exact and (k <= 128 or m < 64) else most


def _share(writer: Writer, blocks: int, height: int, threads: int) -> tuple[Value | int, Value | int, Value]:
    """This thread's first row and the one after its last, and whether it has the rows that are left over."""
    if threads == 1:
        return 0, blocks * height, Value("true", "i1")
    own, count = (
        writer.convert("sext", writer.here(writer.declared(name, "i32"), "i32"), "i64")
        for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    following = writer.binary("add", own, integer(1))
    first, last = (
        writer.binary("mul", writer.binary("sdiv", writer.binary("mul", x, integer(blocks)), count), integer(height))
        for x in (own, following)
    )
    return first, last, writer.binary("icmp eq", following, count, "i1")


def _in_threads(module: Module, name: str, threads: int) -> str:
    """Run on torch's own OpenMP threads, as many as are allowed by then. A forked child would hang on more than one."""
    writer, most = Writer(module), integer(threads, "i32")
    allowed = writer.here(writer.declared("omp_get_max_threads", "i32"), "i32")
    count = writer.select(writer.binary("icmp slt", allowed, most, "i1"), allowed, most)
    arguments = Value(f"@{name}", "ptr"), Value("%table", "ptr"), count, integer(0, "i32")
    writer.line(writer.declared("GOMP_parallel", "void", *arguments))
    return writer.finish()


def _tile_function(module: Module, left: View, right: View, rows: int, columns: int, pitch: int) -> str:
    writer, dtype, element = Writer(module), left.dtype, TYPES[left.dtype]
    lanes = min(module.lanes * 4 // dtype.itemsize, 1 << (columns - 1).bit_length())
    starts = range(0, columns, lanes)

    def step(index: Value, totals: list[Value]) -> list[Value]:
        a = writer.address(Value("%a", "ptr"), [(index, left.strides[2])], element)
        b = writer.address(Value("%b", "ptr"), [(index, right.strides[1])], element)
        loaded = [
            values.read(writer, writer.offset(b, integer(start), element), dtype, 1, lanes, min(lanes, columns - start))
            for start in starts
        ]
        following = []
        for row in range(rows):
            factor = values.read(writer, writer.offset(a, integer(row * left.strides[1]), element), dtype)
            following += [values.operate(writer, "fmuladd", dtype, [factor, x, totals.pop(0)]) for x in loaded]
        return following

    zeros = [writer.spread(values.literal(0, dtype), lanes)] * (rows * len(starts))
    places = [row * pitch + start for row in range(rows) for start in starts]
    for place, total in zip(places, writer.loop(0, left.shape[2], 1, step, zeros), strict=True):
        values.write(
            writer, writer.offset(Value("%tile", "ptr"), integer(place), element), total, dtype, 1, lanes, lanes
        )
    return writer.finish("ptr %a, ptr %b, ptr %tile")
