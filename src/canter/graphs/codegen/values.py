"""The instruction for each operation of an expression, and for loading and storing lanes."""

import struct

import torch

from canter.graphs.codegen.vectors import SHUFFLED
from canter.graphs.codegen.writer import TYPES, Value, Writer, integer, integers
from canter.graphs.expressions import FLOATS, Number

_MANGLED = {"float": "f32", "double": "f64"}
_INTRINSICS = {"fabs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmuladd"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


def literal(number: Number, dtype: torch.dtype) -> Value:
    if dtype is torch.bool:
        return Value("true" if number else "false", "i1")
    if dtype in FLOATS:
        rounded = torch.tensor(float(number), dtype=torch.float64).to(dtype).item() if abs(number) > 3e38 else number
        if dtype is torch.float32:
            rounded = struct.unpack("f", struct.pack("f", rounded))[0]
        return Value("0x" + struct.pack(">d", rounded).hex(), TYPES[dtype])
    half = 1 << (8 * dtype.itemsize - 1)
    return integer((int(number) + half) % (2 * half) - half, TYPES[dtype])


def mangled(value: Value) -> str:
    return (f"v{value.lanes}" if value.lanes else "") + _MANGLED.get(value.element, value.element)


def operate(writer: Writer, operation: str, dtype: torch.dtype, args: list[Value]) -> Value:
    """`dtype` is that of the arguments."""
    real, sign = dtype in FLOATS, "u" if dtype in (torch.uint8, torch.bool) else "s"
    if operation in _COMPARISONS:
        prefix = ("u" if operation == "ne" else "o") if real else "" if operation in ("eq", "ne") else sign
        return writer.binary(f"{'f' if real else 'i'}cmp {prefix}{operation}", args[0], args[1], "i1")
    if operation in ("add", "sub", "mul", "div", "rem"):
        prefix = "f" if real else sign if operation in ("div", "rem") else ""
        return writer.binary(
            "or" if dtype is torch.bool and operation == "add" else prefix + operation, args[0], args[1]
        )
    if operation in ("and", "or", "xor", "shl", "shr", "urem"):
        return writer.binary(("lshr" if sign == "u" else "ashr") if operation == "shr" else operation, args[0], args[1])
    if operation == "neg":
        return writer.pure(f"fneg {args[0]}", args[0].element, args[0].lanes, args[0])
    lanes, element = max(arg.lanes for arg in args), args[0].element
    args = [writer.spread(arg, lanes) for arg in args]
    if operation in _INTRINSICS:
        call = writer.declared(f"llvm.{operation}.{mangled(args[0])}", args[0].type, *args)
        return writer.pure(call, element, lanes, *args)
    name = operation + ("f" if dtype is torch.float32 else "")  # In the C library, a lane at a time.
    if not lanes:
        return writer.pure(writer.declared(name, element, *args), element, 0, *args)
    result = Value("poison", element, lanes)
    for lane in range(lanes):
        found = operate(writer, operation, dtype, [writer.lane(arg, lane) for arg in args])
        result = writer.pure(f"insertelement {result}, {found}, i32 {lane}", element, lanes, result, found)
    return result


def cast(writer: Writer, value: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    element, unsigned = TYPES[dtype], source in (torch.uint8, torch.bool)
    if dtype is torch.bool:
        return operate(writer, "ne", source, [value, literal(0, source)])
    if element == value.element:
        return value
    if dtype in FLOATS:
        wider = "fpext" if dtype is torch.float64 else "fptrunc"
        return writer.convert(wider if source in FLOATS else "uitofp" if unsigned else "sitofp", value, element)
    if source in FLOATS:  # Through the integer that C++ would, so that values out of range wrap as in torch.
        middle = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
        whole = writer.convert("fptosi", value, TYPES[middle])
        return cast(writer, writer.pure(f"freeze {whole}", whole.element, whole.lanes, whole), middle, dtype)
    narrower = dtype.itemsize < source.itemsize
    return writer.convert("trunc" if narrower else "zext" if unsigned else "sext", value, element)


def combined(writer: Writer, combine: str, dtype: torch.dtype, total: Value, value: Value) -> Value:
    """One step of a reduction. The greatest or least is NaN if any value is."""
    if combine in ("add", "mul"):
        return operate(writer, combine, dtype, [total, value])
    better = operate(writer, "gt" if combine == "max" else "lt", dtype, [value, total])
    if dtype in FLOATS:
        better = writer.binary("or", better, operate(writer, "ne", dtype, [value, value]))
    return writer.select(better, value, total)


def neutral(combine: str, dtype: torch.dtype) -> Value:
    if combine in ("add", "mul"):
        return literal(combine == "mul", dtype)
    if dtype is torch.bool:
        return literal(combine == "min", dtype)
    if dtype in FLOATS:
        return literal(torch.inf if combine == "min" else -torch.inf, dtype)
    return literal(torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min, dtype)


def first_lanes(active: int, lanes: int) -> Value:
    return integers([int(lane < active) for lane in range(lanes)], "i1")


def stored_as(dtype: torch.dtype) -> str:
    return "i8" if dtype is torch.bool else TYPES[dtype]


def read(writer: Writer, at: Value, dtype: torch.dtype, stride: int = 0, lanes: int = 0, active: int = 0) -> Value:
    """`active` elements, `stride` apart, in a vector of `lanes`. `at` may also be a vector of addresses."""
    element, align = stored_as(dtype), dtype.itemsize
    if not at.lanes and not (stride and lanes):
        value = writer.pure(f"load {element}, {at}, align {align}", element, 0, at)
    elif not at.lanes and stride == 1 and active == lanes:
        value = writer.pure(f"load <{lanes} x {element}>, {at}, align {align}", element, lanes, at)
    else:
        at, kind, mask = _masked(writer, at, element, stride, lanes, active)
        blank = Value("zeroinitializer", element, mask.lanes)
        name = f"llvm.masked.{'gather' if at.lanes else 'load'}.{mangled(blank)}.{kind}"
        call = writer.declared(name, blank.type, at, integer(align, "i32"), mask, blank)
        value = writer.pure(call, element, mask.lanes, at)
        value = value if mask.lanes == lanes else writer.shuffle(value, range(0, mask.lanes, stride))
    return writer.binary("icmp ne", value, integer(0, "i8"), "i1") if dtype is torch.bool else value


def write(
    writer: Writer, at: Value, value: Value, dtype: torch.dtype, stride: int = 0, lanes: int = 0, active: int = 0
) -> None:
    element = stored_as(dtype)
    value = writer.spread(writer.convert("zext", value, element) if dtype is torch.bool else value, lanes)
    if not lanes or (stride == 1 and active == lanes):
        writer.line(f"store {value}, {at}, align {dtype.itemsize}")
        return
    at, kind, mask = _masked(writer, at, element, stride, lanes, active)
    value = value if mask.lanes == lanes else writer.shuffle(value, [lane // stride for lane in range(mask.lanes)])
    name = f"llvm.masked.{'scatter' if at.lanes else 'store'}.{mangled(value)}.{kind}"
    writer.line(writer.declared(name, "void", value, at, integer(dtype.itemsize, "i32"), mask))


def _masked(writer: Writer, at: Value, element: str, stride: int, lanes: int, active: int) -> tuple[Value, str, Value]:
    """The address or addresses of a masked access, their type as an intrinsic's name has it, and the mask."""
    if not at.lanes and 0 < stride <= SHUFFLED:
        return at, "p0", integers([int(i % stride == 0 and i < active * stride) for i in range(lanes * stride)], "i1")
    if stride or not at.lanes:
        at = writer.offset(at, integers([lane * stride for lane in range(lanes)], "i64"), element)
    return at, f"v{lanes}p0", first_lanes(active, lanes)
