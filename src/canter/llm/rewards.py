"""Scoring a batch of replies with a user's reward functions."""

import contextlib
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from canter.errors import CanterError, DivergedError, InputError
from canter.llm.calls import Call, Failure, outcomes
from canter.llm.prompts import brief
from canter.llm.signatures import Shown, UserFunction

_LARGEST = float(np.finfo(np.float32).max)


def rewards_for(
    functions: Sequence[UserFunction],
    replies: Sequence[Shown],
    more: Mapping[str, object] = {},
    workers: int = 0,
    timeout: float = 0,
) -> np.ndarray:
    """[replies, functions], with NaN where a function gave None. Those in TRL's form may also take `more`."""
    table = np.full((len(replies), len(functions)), np.nan)
    calls: list[Call] = []
    places: list[tuple[int, int | None]] = []  # Each call's column, and its row unless it scores them all.
    for column, function in enumerate(functions):
        if function.takes_lists(replies[0].fields):
            calls.append(function.for_all(replies, more))
            places.append((column, None))
        else:
            calls += map(function.for_one, replies)
            places += [(column, row) for row in range(len(replies))]
    with contextlib.closing(outcomes(calls, workers, timeout)) as results:
        for index, result in results:
            column, row = places[index]
            role = functions[column].role
            untried = row is None and functions[column].lists is None
            if untried and (scores := _one_by_one(functions[column], result, replies, workers, timeout)) is not None:
                table[:, column] = scores
                continue
            if isinstance(result, Failure):
                where = f"a batch that starts with {replies[0]}" if row is None else replies[row]
                raise failed(role, result, str(where), timeout) from result.error
            for each, value in enumerate(_listed(role, result, len(replies))) if row is None else [(row, result)]:
                table[each, column] = _number(role, value, replies[each])
    return table


def _one_by_one(
    function: UserFunction, for_lists: object, replies: Sequence[Shown], workers: int, timeout: float
) -> np.ndarray | None:
    """A function of one reply may call its arguments anything, even by TRL's names. Its first call shows that."""
    misfit = (isinstance(for_lists, Failure) and for_lists.error) or isinstance(plain(for_lists), numbers.Real)
    if misfit and function.may_take_one(replies[0].fields):
        function.lists = False
        with contextlib.suppress(CanterError):
            scores = rewards_for([function], replies, {}, workers, timeout)[:, 0]
            warnings.warn(
                f"The {function.role} function has TRL's names, but gave no list, so it gets one prompt and one "
                "response at a time. To say so, name its arguments prompt and response.",
                stacklevel=2,
            )
            return scores
    function.lists = True
    return None


def failed(role: str, failure: Failure, where: str, timeout: float = 0) -> CanterError:
    if failure.error is None:
        return CanterError(f"The {role} function took over call_timeout = {timeout:g} seconds for {where}.")
    return CanterError(f"The {role} function raised {type(failure.error).__name__} ({failure.error}) for {where}.")


def plain(value: object) -> object:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _listed(role: str, result: object, count: int) -> list[object]:
    values = plain(result)
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else None
    if listed is None or len(listed) != count:
        found = brief(result) if listed is None else f"a list of {len(listed)}"
        raise InputError(
            f"The {role} function takes lists, as in TRL, so it must return a number or None for each of the {count} "
            f"completions, not {found}. To score one reply at a time, name its arguments prompt and response."
        )
    return listed


def _number(role: str, result: object, reply: Shown) -> float:
    if (value := plain(result)) is None:
        return np.nan
    if not isinstance(value, numbers.Real):
        raise InputError(f"The {role} must be a number, but is {brief(value)} for {reply}.")
    if not abs(float(value)) <= _LARGEST:
        raise DivergedError(f"The {role} is {str(value).replace('nan', 'NaN')} for {reply}.")
    return float(value)
