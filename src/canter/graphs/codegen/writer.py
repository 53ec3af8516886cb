"""Writing one LLVM function. Each instruction goes in the outermost loop that has its operands, and only once."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}


class Value(NamedTuple):
    """`lanes` is 0 for a scalar. `depth` counts the loops that it changes in."""

    name: str
    element: str
    lanes: int = 0
    depth: int = 0

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def integer(number: int, element: str = "i64") -> Value:
    return Value(str(number), element)


def integers(numbers: Sequence[int | str], element: str = "i32") -> Value:
    return Value(f"<{', '.join(f'{element} {number}' for number in numbers)}>", element, len(numbers))


@dataclass
class Module:
    """Functions by their text, so that each is compiled once however often a graph uses it."""

    lanes: int
    registers: int
    threads: int
    definitions: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on some processors.
        width = f'"prefer-vector-width"="{32 * self.lanes}" "min-legal-vector-width"="{32 * self.lanes}"'
        return "\n".join([*self.definitions.values(), f"attributes #0 = {{ {width} }}"])


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Writer:
    """The function takes `%table`, which points to its pointers. It returns 0, or 1 if a check fails."""

    def __init__(self, module: Module) -> None:
        self.module, self._scopes, self._numbers = module, [_Scope()], itertools.count()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def line(self, text: str, depth: int | None = None) -> None:
        self._scopes[self.depth if depth is None else depth].lines.append(text)

    def here(self, text: str, element: str, lanes: int = 0) -> Value:
        """An instruction that has to stay where it is."""
        value = Value(f"%v{next(self._numbers)}", element, lanes, self.depth)
        self.line(f"{value.name} = {text}")
        return value

    def pure(self, text: str, element: str, lanes: int, *operands: Value) -> Value:
        depth = max([operand.depth for operand in operands], default=0)
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = Value(f"%v{next(self._numbers)}", element, lanes, depth)
            scope.lines.append(f"{scope.known[text].name} = {text}")
        return scope.known[text]

    def binary(self, instruction: str, a: Value, b: Value, element: str | None = None) -> Value:
        a, b = self.spread(a, b.lanes), self.spread(b, a.lanes)
        return self.pure(f"{instruction} {a}, {b.name}", element or a.element, a.lanes, a, b)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        kind = value._replace(element=element).type
        return self.pure(f"{instruction} {value} to {kind}", element, value.lanes, value)

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        lanes = max(condition.lanes, chosen.lanes, other.lanes)
        values = [self.spread(value, lanes) for value in (condition, chosen, other)]
        return self.pure(f"select {', '.join(map(str, values))}", chosen.element, lanes, *values)

    def spread(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane."""
        if value.lanes or not lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        one = self.pure(f"insertelement <1 x {value.element}> poison, {value}, i32 0", value.element, 1, value)
        return self.shuffle(one, [0] * lanes)

    def lane(self, vector: Value, number: int) -> Value:
        return self.pure(f"extractelement {vector}, i32 {number}", vector.element, 0, vector)

    def shuffle(self, first: Value, picks: Sequence[int | str], second: Value | None = None) -> Value:
        second = second or Value("poison", first.element, first.lanes)
        order = integers(picks) if any(picks) else f"<{len(picks)} x i32> zeroinitializer"
        return self.pure(f"shufflevector {first}, {second}, {order}", first.element, len(picks), first, second)

    def declared(self, name: str, result: str, *arguments: Value) -> str:
        """The text of a call of a function from outside."""
        self.module.definitions[name] = f"declare {result} @{name}({', '.join(value.type for value in arguments)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def pointer(self, number: int) -> Value:
        return self.pure(f"load ptr, {self.offset(Value('%table', 'ptr'), integer(number), 'ptr')}", "ptr", 0)

    def offset(self, pointer: Value, index: Value, element: str) -> Value:
        if index.name == "0":
            return pointer
        return self.pure(f"getelementptr {element}, {pointer}, {index}", "ptr", index.lanes, pointer, index)

    def address(self, pointer: Value, steps: Sequence[tuple[Value, int]], element: str) -> Value:
        """`pointer`, moved on by each index times its stride."""
        for index, stride in sorted(steps, key=lambda step: step[0].depth):
            if stride:
                step = index if stride == 1 else self.binary("mul nsw", index, integer(stride))
                pointer = self.offset(pointer, step, element)
        return pointer

    def stop_if(self, failed: Value) -> None:
        label = f"passed{next(self._numbers)}"
        self.line(f"br {failed}, label %failed, label %{label}\n{label}:", failed.depth)

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        number = next(self._numbers)
        self._scopes.append(_Scope())
        yield
        lines = self._scopes.pop().lines
        self.line(f"br {condition}, label %then{number}, label %else{number}\nthen{number}:")
        self._scopes[-1].lines += [*lines, f"br label %else{number}\nelse{number}:"]

    def loop(
        self,
        start: Value | int,
        end: Value | int,
        step: int,
        body: Callable[[Value, list[Value]], list[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """Run `body` at least once. It is given the index and the carried values, and returns their next ones."""
        number, depth = next(self._numbers), self.depth + 1
        once = isinstance(start, int) and isinstance(end, int) and start + step >= end
        start, end = (integer(limit) if isinstance(limit, int) else limit for limit in (start, end))
        self._scopes.append(_Scope())
        index = start._replace(depth=depth) if once else Value(f"%i{number}", "i64", 0, depth)
        current = [Value(f"%c{number}.{i}", value.element, value.lanes, depth) for i, value in enumerate(carried)]
        following = body(index, list(carried if once else current)) or []
        lines = self._scopes.pop().lines
        if not once:
            pairs = zip(
                [index, *current], [start, *carried], [f"%n{number}", *(v.name for v in following)], strict=True
            )
            phis = [f"{v.name} = phi {v.type} [{a.name}, %before{number}], [{b}, %end{number}]" for v, a, b in pairs]
            opening = f"br label %before{number}\nbefore{number}:\nbr label %loop{number}\nloop{number}:"
            closing = (
                f"br label %end{number}\nend{number}:\n%n{number} = add nsw {index}, {step}\n"
                f"%more{number} = icmp slt i64 %n{number}, {end.name}\n"
                f"br i1 %more{number}, label %loop{number}, label %after{number}\nafter{number}:"
            )
            lines = [opening, *phis, *lines, closing]
        self._scopes[-1].lines += lines
        return [value._replace(depth=self.depth) for value in following]

    def tiles(self, size: int, step: int, body: Callable[[Value, int], None]) -> None:
        """Cover `size` in whole steps and then what is left. `body` is given each piece's start and length."""
        if whole := size - size % step:
            self.loop(0, whole, step, lambda index, _: body(index, step))
        if whole < size:
            self.loop(whole, size, step, lambda index, _: body(index, size - whole))

    def finish(self, arguments: str = "ptr %table") -> str:
        """Add the function to the module, and return its name."""
        body = "\n".join([*self._scopes[0].lines, "ret i64 0\nfailed:\nret i64 1"])
        name = "k" + hashlib.blake2b(f"{arguments}{body}".encode(), digest_size=10).hexdigest()
        self.module.definitions[name] = f"define i64 @{name}({arguments}) nounwind #0 {{\n{body}\n}}"
        return name
