"""Functions that are no plain loop: transposing, torch's Mersenne Twister, and the one that runs a graph's steps."""

import math
from functools import partial

import torch

from canter.graphs.codegen import values
from canter.graphs.codegen.writer import TYPES, Module, Value, Writer, integer
from canter.graphs.nodes import Routine
from canter.graphs.views import View

# A step is its function, the number of its pointers, and those. This gives the place of one that fails, or null.
RUN = """define ptr @run(ptr %first) nounwind {
start:
br label %next
next:
%step = phi ptr [%first, %start], [%following, %call]
%function = load ptr, ptr %step
%finished = icmp eq ptr %function, null
br i1 %finished, label %done, label %call
call:
%counted = getelementptr i64, ptr %step, i64 1
%count = load i64, ptr %counted
%table = getelementptr i64, ptr %step, i64 2
%following = getelementptr i64, ptr %table, i64 %count
%code = call i64 %function(ptr %table)
%passed = icmp eq i64 %code, 0
br i1 %passed, label %next, label %failed
failed:
ret ptr %step
done:
ret ptr null
}"""

# The generator's state as `get_state` gives it, in bytes. Each of its words has 64 bits to itself.
_LEFT, _NEXT, _WORDS, _SPARE_NORMAL, _HAS_SPARE = 8, 16, 24, 5024, 5040
_COUNT, _MIDDLE = 624, 397


def routine_function(module: Module, routine: Routine) -> tuple[str, list[View]]:
    writer, source, target = Writer(module), routine.reads[0], routine.writes[0]
    write = {"transpose": _transpose, "words": _words, "normals": _normals, "permutation": _permutation}[routine.name]
    write(writer, writer.pointer(0), writer.pointer(1), source, target)
    return writer.finish(), [source, target]


def _transpose(writer: Writer, source: Value, target: Value, given: View, wanted: View) -> None:
    """In square blocks. Interleaving rows from the two halves, once for each bit of the size, turns one over."""
    (batch, rows, columns), dtype, element = given.shape, given.dtype, TYPES[given.dtype]
    size = min(writer.module.lanes * 4 // dtype.itemsize, 8)
    picks = [[lane // 2 + size * (lane % 2) + half for lane in range(size)] for half in (0, size // 2)]

    def block(entry: Value, row: Value, height: int, column: Value, width: int) -> None:
        start = writer.address(source, list(zip((entry, row, column), given.strides, strict=True)), element)
        end = writer.address(target, list(zip((entry, row, column), wanted.strides, strict=True)), element)
        vectors = [Value("poison", element, size)] * size
        for i in range(width):
            at = writer.offset(start, integer(i * given.strides[2]), element)
            vectors[i] = values.read(writer, at, dtype, 1, size, height)
        for _ in range(size.bit_length() - 1):
            vectors = [writer.shuffle(vectors[i], p, vectors[i + size // 2]) for i in range(size // 2) for p in picks]
        for i in range(height):  # The copy's rows are padded to whole vectors.
            at = writer.offset(end, integer(i * wanted.strides[1]), element)
            values.write(writer, at, vectors[i], dtype, 1, size, size)

    def matrix(entry: Value, _: list[Value]) -> None:
        writer.tiles(rows, size, lambda row, height: writer.tiles(columns, size, partial(block, entry, row, height)))

    writer.loop(0, batch, 1, matrix)


def _field(writer: Writer, state: Value, offset: int) -> Value:
    return writer.offset(state, integer(offset), "i8")


def _twist(module: Module) -> str:
    """Replace all 624 words. A vector's worth at a time is safe, since no word needs one fewer than 227 behind."""
    writer = Writer(module)
    words = _field(writer, Value("%table", "ptr"), _WORDS)

    def renew(start: int, end: int, lanes: int, following: int, far: int) -> None:
        def some(index: Value, _: list[Value]) -> None:
            here = writer.offset(words, index, "i64")
            own, after, other = (
                values.read(writer, writer.offset(here, integer(shift), "i64"), torch.int64, 1, lanes, lanes)
                for shift in (0, following, far)
            )
            top, rest = writer.binary("and", own, integer(1 << 31)), writer.binary("and", after, integer(2**31 - 1))
            odd = writer.convert("trunc", after, "i1")
            mixed = writer.binary("lshr", writer.binary("or", top, rest), integer(1))
            mixed = writer.binary("xor", mixed, writer.select(odd, integer(0x9908B0DF), integer(0)))
            values.write(writer, here, writer.binary("xor", other, mixed), torch.int64, 1, lanes, lanes)

        writer.loop(start, end, lanes or 1, some)

    turn = _COUNT - _MIDDLE
    for start, end, far in ((0, turn, _MIDDLE), (turn, _COUNT - 1, -turn)):
        whole = end - (end - start) % 8
        renew(start, whole, 8, 1, far)
        renew(whole, end, 0, 1, far)
    renew(_COUNT - 1, _COUNT, 0, 1 - _COUNT, -turn)
    return writer.finish()


def _word(writer: Writer, state: Value) -> Value:
    """The generator's next 32 bits, in an i64."""
    left_at, next_at = _field(writer, state, _LEFT), _field(writer, state, _NEXT)
    left = writer.binary("sub", writer.here(f"load i32, {left_at}", "i32"), integer(1, "i32"))
    spent = writer.binary("icmp eq", left, integer(0, "i32"), "i1")
    with writer.only_if(spent):
        writer.here(f"call i64 @{_twist(writer.module)}({state})", "i64")
    place = writer.select(spent, integer(0), writer.here(f"load i64, {next_at}", "i64"))
    writer.line(f"store {writer.select(spent, integer(_COUNT, 'i32'), left)}, {left_at}")
    writer.line(f"store {writer.binary('add', place, integer(1))}, {next_at}")
    word = writer.here(f"load i64, {writer.offset(_field(writer, state, _WORDS), place, 'i64')}", "i64")
    for shift, bits, mask in (("lshr", 11, -1), ("shl", 7, 0x9D2C5680), ("shl", 15, 0xEFC60000), ("lshr", 18, -1)):
        word = writer.binary(
            "xor", word, writer.binary("and", writer.binary(shift, word, integer(bits)), integer(mask))
        )
    return word


def _words(writer: Writer, state: Value, out: Value, _: View, target: View) -> None:
    def one(index: Value, _: list[Value]) -> None:
        writer.line(f"store {writer.convert('trunc', _word(writer, state), 'i32')}, {writer.offset(out, index, 'i32')}")

    writer.loop(0, target.size, 1, one)


def _normals(writer: Writer, state: Value, out: Value, _: View, target: View) -> None:
    """Box and Muller's pairs in float64. The second of a pair waits in the generator until it is asked for."""
    spare_at, flag_at, double = _field(writer, state, _SPARE_NORMAL), _field(writer, state, _HAS_SPARE), torch.float64

    def maths(operation: str, *args: Value | float) -> Value:
        given = [arg if isinstance(arg, Value) else values.literal(arg, double) for arg in args]
        return values.operate(writer, operation, double, given)

    def unit() -> Value:
        bits = writer.binary("or", writer.binary("shl", _word(writer, state), integer(32)), _word(writer, state))
        return maths("mul", writer.convert("sitofp", writer.binary("and", bits, integer(2**53 - 1)), "double"), 2**-53)

    def one(index: Value, _: list[Value]) -> None:
        at = writer.offset(out, index, "double")
        fresh = writer.binary("icmp eq", writer.here(f"load i32, {flag_at}", "i32"), integer(0, "i32"), "i1")
        writer.line(f"store {writer.here(f'load double, {spare_at}', 'double')}, {at}")
        writer.line(f"store double 0.0, {spare_at}\nstore {writer.convert('zext', fresh, 'i32')}, {flag_at}")
        with writer.only_if(fresh):
            angle = maths("mul", unit(), math.tau)
            radius = maths("sqrt", maths("mul", maths("log1p", maths("neg", unit())), -2))
            for function, place in (("cos", at), ("sin", spare_at)):
                writer.line(f"store {maths('mul', radius, maths(function, angle))}, {place}")

    writer.loop(0, target.size, 1, one)


def _permutation(writer: Writer, state: Value, out: Value, _: View, target: View) -> None:
    """Fisher and Yates's shuffle."""

    def swap(index: Value, _: list[Value]) -> None:
        ahead = writer.binary("urem", _word(writer, state), writer.binary("sub", integer(target.size), index))
        places = [writer.offset(out, place, "i64") for place in (index, writer.binary("add", index, ahead))]
        for value, at in zip([writer.here(f"load i64, {at}", "i64") for at in places], places[::-1], strict=True):
            writer.line(f"store {value}, {at}")

    writer.loop(0, target.size, 1, lambda i, _: writer.line(f"store {i}, {writer.offset(out, i, 'i64')}"))
    if target.size > 1:
        writer.loop(0, target.size - 1, 1, swap)
