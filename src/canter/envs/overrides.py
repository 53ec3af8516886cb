"""Rows by way of an env's public methods, for a user who has overridden those."""

from collections.abc import Callable
from typing import Protocol, cast

import numpy as np
from tensordict import TensorDictBase

from canter.data.columns import Row, copied, row_like
from canter.envs.spec_set import ANEW, UNSEEN, RowEnv, from_row, is_everywhere, write_member


class _Public(Protocol):
    _reset_keywords: dict[str, object]

    def step(self, tensordict: TensorDictBase) -> TensorDictBase: ...
    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase: ...


def _copies(row: Row) -> Row:
    return {key: copied(value) for key, value in row.items() if key not in (ANEW, UNSEEN)}


def _step_row(env: RowEnv, row: Row) -> Row:
    data = cast(_Public, env).step(from_row(env, _copies(row), row["done"].shape[:-1]))
    following = _copies(row_like(row["done"], data["next"]))
    env.row_layout.settle_done(following)
    return following


def _step_row_into(env: RowEnv, row: Row, out: Row, index: int) -> None:
    write_member(env.step_row({key: value[index, ...] for key, value in row.items()}), out, index)


def _reset_row(env: RowEnv, row: Row, mask: np.ndarray) -> Row:
    public, layout = cast(_Public, env), env.row_layout
    given = _copies(row if is_everywhere(row, mask) else {**row, "_reset": mask[..., None]})
    arguments = [from_row(env, given, mask.shape)] if given or mask.shape != env.batch_size else []
    fresh = row_like(mask, public.reset(*arguments, **public._reset_keywords))
    # What the policy wrote comes back as it went in, and must not outlive the episode.
    stale = row.keys() - {*layout.after_reset, *layout.state_keys}
    return _copies({key: value for key, value in fresh.items() if key not in stale})


def route_overrides(is_overridden: Callable[[str], bool]) -> dict[str, Callable[..., object]]:
    """The methods on rows that must give way, by name. One that the user has written too stays."""
    routes: dict[str, dict[str, Callable[..., object]]] = {
        "step": {"step_row": _step_row, "step_row_into": _step_row_into},
        "reset": {"reset_row": _reset_row},
    }
    wanted = [methods for public, methods in routes.items() if is_overridden(public)]
    return {name: method for methods in wanted for name, method in methods.items() if not is_overridden(name)}


def has_public_overrides(env: RowEnv) -> bool:
    """Then no graph can stand in for its steps."""
    methods = env.step_row, env.reset_row
    return any(getattr(x, "__func__", getattr(x, "func", None)) in (_step_row, _reset_row) for x in methods)
