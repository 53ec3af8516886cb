"""Laying prompts and completions out in rows for a forward pass.

A completion's last token is never an input, and its first is scored from its prompt's last position.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

Tokens = tuple[int, ...]
_SHORT_ROW = 256  # Up to this length, attention over a whole row costs little beside the other layers.


@dataclass
class Block:
    """A prompt, then the completions that attend to it, each with its numbers in the batch."""

    prompt: Tokens
    completions: dict[Tokens, list[int]] = field(default_factory=dict)
    size: int = 0

    def add(self, completion: Tokens, numbers: list[int]) -> "Block":
        self.completions[completion] = numbers
        self.size = (self.size or len(self.prompt)) + len(completion) - 1
        return self


Row = list[Block]


@dataclass(frozen=True)
class Pass:
    """The inputs of one forward pass: `arrays` holds the tokens, positions, segments and parents, each [rows, width].

    A token sees the earlier ones of its own segment and of its parent. Padding is segment 0.
    `sources` maps each completion's number to the flat positions whose logits score it.
    """

    arrays: np.ndarray
    sources: dict[int, np.ndarray]


def sources_of(plans: Sequence[Pass]) -> np.ndarray:
    """For each token of the completions, in order, the position that scores it, with the passes laid end to end."""
    sources, offset = {}, 0
    for plan in plans:
        sources.update({number: flat + offset for number, flat in plan.sources.items()})
        offset += plan.arrays[0].size
    return np.concatenate([sources[number] for number in sorted(sources)])


def separate_blocks(prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> list[Block]:
    pairs = enumerate(zip(prompts, completions, strict=True))
    return [Block(prompt).add(completion, [number]) for number, (prompt, completion) in pairs if completion]


def shared_blocks(prompts: Sequence[Tokens], completions: Sequence[Tokens], budget: int) -> list[Block]:
    """One block a prompt. Attention within a block is quadratic, so one over the budget is split."""
    groups: dict[Tokens, dict[Tokens, list[int]]] = {}
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        if completion:
            groups.setdefault(prompt, {}).setdefault(completion, []).append(number)
    blocks = []
    for prompt, members in groups.items():
        blocks.append(Block(prompt))
        for completion, numbers in members.items():
            if blocks[-1].size and blocks[-1].size + len(completion) - 1 > budget:
                blocks.append(Block(prompt))
            blocks[-1].add(completion, numbers)
    return blocks


def bin_pack(blocks: list[Block], budget: int) -> list[Row]:
    """First fit, longest first, into rows no longer than they need be."""
    ordered = sorted(blocks, key=lambda block: -block.size)
    room = np.full(len(ordered), max(ordered[0].size, min(budget, _SHORT_ROW)))
    rows: dict[int, Row] = {}
    for block in ordered:
        first = int(np.argmax(room[: len(rows) + 1] >= block.size))
        rows.setdefault(first, []).append(block)
        room[first] -= block.size
    return list(rows.values())


def _length(row: Row) -> int:
    return sum(block.size for block in row)


def passes(rows: list[Row], slack: float) -> Iterator[Pass]:
    """Rows of like length go together, while at most `slack` of a pass is spent on evening them up."""
    together: list[Row] = []
    used = 0
    for row in sorted(rows, key=_length, reverse=True):
        if together and used + _length(row) < (1 - slack) * _length(together[0]) * (len(together) + 1):
            yield _lay_out(together)
            together, used = [], 0
        together.append(row)
        used += _length(row)
    yield _lay_out(together)


def _lay_out(rows: list[Row]) -> Pass:
    width = _length(rows[0])
    arrays = np.zeros((4, len(rows) * width), np.int64)
    tokens, positions, segment, parent = arrays
    sources: dict[int, np.ndarray] = {}

    def write(start: int, piece: Tokens, position: int, owner: int) -> int:
        span = slice(start, start + len(piece))
        tokens[span], positions[span] = piece, np.arange(position, position + len(piece))
        segment[span], parent[span] = start + 1, owner + 1
        return span.stop

    for index, row in enumerate(rows):
        end = index * width
        for block in row:
            head = end
            end = write(head, block.prompt, 0, head)
            last = end - 1
            for completion, numbers in block.completions.items():
                start, end = end, write(end, completion[:-1], len(block.prompt), head)
                sources.update(dict.fromkeys(numbers, np.append(last, np.arange(start, end))))
    return Pass(arrays.reshape(4, len(rows), width), sources)
