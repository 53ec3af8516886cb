"""The few replies of a step that a person gets to read."""

import itertools
import json
import math

from canter.data.files import State


def samples_of(groups: list[list[State]], count: int) -> list[State]:
    """The best and the worst of each group in turn, then the next best and the next worst."""
    pairs = []
    for group in groups:
        ranked = sorted(group, key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
        order = [ranked.pop(-(n % 2)) for n in range(len(group))]
        pairs.append([order[start : start + 2] for start in range(0, len(order), 2)])
    chosen = [sample for level in zip(*pairs, strict=True) for pair in level for sample in pair]
    # A reward may note anything, and a model may call a tool with NaN, which JSON lacks.
    written = (json.dumps(sample, default=str, skipkeys=True) for sample in itertools.islice(chosen, count))
    return [json.loads(text, parse_constant=str) for text in written]


def as_text(samples: list[State]) -> str:
    return "\n\n".join("\n".join(f"{name}: {_shown(value)}" for name, value in each.items()) for each in samples)


def _shown(value: object) -> str:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value)):
        return str(value)
    lines = []
    for message in value:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        lines.append(f"\n  [{message['role']}] {' '.join(filter(None, [message.get('content'), *calls]))}")
    return "".join(lines)
