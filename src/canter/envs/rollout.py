"""The one rollout loop, run by `env.rollout`, by every collector and by evaluation."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from canter.data.columns import Columns, Row, blank, blank_like, joined, to_trajectories, where
from canter.data.composite import fitted
from canter.data.keys import Key, Leaves, key_of, missing_key, under
from canter.data.specs import first_element
from canter.envs.spec_set import Forms, RowEnv, leading_dims
from canter.graphs.cpu import is_sealed
from canter.modules.guarded import refuse_overrides
from canter.modules.masks import ActionMasks, choice_counts
from canter.modules.program import (
    BatchShape,
    Opaque,
    RowPolicy,
    Step,
    flatten,
    policy_steps,
    random_row_policy,
    row_policy,
    wiring_of,
)
from canter.modules.random_policy import MaskedRandomPolicy, RandomPolicy

# From a TensorDict to one with actions, or from observations to actions.
Policy = Callable[..., TensorDictBase | torch.Tensor | tuple[torch.Tensor, ...]]


def check_actions(values: Leaves, actions: Forms, leading: tuple[int, ...] = ()) -> None:
    """Refuse a missing action, or one whose shape would be broadcast or misread."""
    for key, (shape, dtype) in actions.items():
        if key not in values:
            raise missing_key(key, values, "The env")
        found, wanted = values[key].shape, leading + shape
        # Objects may also come as a padded tensor, such as the tokens of responses.
        if found != wanted and not (dtype.hasobject and found[: len(wanted)] == wanted):
            raise ValueError(f"{key!r} has shape {list(found)}, but the env expects {list(wanted)}.")


def check_choices(values: Leaves, choices: list[Key]) -> None:
    """Refuse a fraction where the env takes an index, which a cast would silently cut."""
    for key in choices:
        value = values[key]
        floating = value.is_floating_point() if isinstance(value, torch.Tensor) else value.dtype.kind == "f"
        if floating and (fractions := value[value != value.round()]).shape[0]:
            raise ValueError(f"{key!r} is an index, so it must be a whole number, not {fractions[0].item():g}.")


def _as(value: np.ndarray, like: np.ndarray) -> np.ndarray:
    return value.to(like) if isinstance(value, torch.Tensor) else value.astype(like.dtype)


class Rollout:
    """Steps an env with a policy, resets the rows that finish, and keeps its place between calls.

    `given` holds entries from the user, such as an env's parameters. They outlive resets, while
    whatever the policy writes is cleared. If `trusting`, any policy is given a TensorDict.
    """

    compiling: Mapping[str, object] | None = None  # For the next policy, as `row_policy` takes it.

    def __init__(
        self,
        env: RowEnv,
        policy: Policy | None = None,
        given: Row | None = None,
        batch_size: torch.Size | None = None,
        *,
        trusting: bool = False,
    ) -> None:
        refuse_overrides(type(env), env._uncalled, "Override step, reset, _step or _reset.")
        self.env, self.unrecorded = env, set(env._unrecorded)
        self.batch_size = tuple(env.batch_size if batch_size is None else batch_size)
        self._layout = env.row_layout
        self._leading = leading_dims(env, self.batch_size)
        self.trusting = trusting
        self.use(policy)
        self.row: Row = dict(given or {})
        self._given = set(self.row)
        self.finished: np.ndarray | None = None  # The rows to reset before the next step, if any.
        self.restart()

    def use(self, policy: Policy | None, graphed: bool = False) -> None:
        """Act with this policy from now on, or at random."""
        random = policy if type(policy) is RandomPolicy else None
        act: RowPolicy | None = None
        if policy is not None and policy is not random:
            keys = self.env.observation_keys, self.env.action_keys
            steps = flatten(policy) if self.trusting and callable(policy) else policy_steps(policy, *keys)
            act = self._acting(policy, steps, BatchShape(self.batch_size, self._layout.groups), graphed)
        self._random, self._act = random, act
        self.policy, self.graphed, self._wiring = policy, graphed, wiring_of(policy)

    def _acting(self, policy: Policy, steps: list[Step], batch: BatchShape, graphed: bool) -> RowPolicy:
        return row_policy(policy, steps, batch, graphed, compiling=self.compiling)

    @property
    def random_policy(self) -> RandomPolicy:
        """It obeys the env's masks, whatever their form. Those of groups lie flat beside their actions."""
        layout, dims = self._layout, len(self.env.batch_size)
        policy = self._random = self._random or RandomPolicy(fitted(layout.specs["action"]))
        if type(policy) is RandomPolicy and layout.masks and policy.specs == layout.leaves("action"):
            masks, actions = (
                {key: first_element(spec, dims) for key, spec in specs.items()}
                for specs in (layout.masks, policy.specs)
            )
            if any(map(choice_counts, actions.values())):
                self._random = MaskedRandomPolicy(fitted(layout.specs["action"]), ActionMasks(masks, actions))
        return self._random

    def _own_random(self) -> RowPolicy | None:
        own, batch = self.env._own_rand_action, BatchShape(self.batch_size, self._layout.groups)
        return own and self._acting(own, [Opaque(own)], batch, False)

    def restart(self, rows: np.ndarray | None = None) -> None:
        """Reset these rows, or all, before the next step."""
        self.finished = np.ones(self.batch_size, bool) if rows is None else rows

    def start(self) -> None:
        """Reset every row now, rather than at the next step."""
        self._reset(np.ones(self.batch_size, bool))

    def carry_on(self) -> None:
        """Take the given entries as the state of episodes under way, and skip the first reset."""
        for key, (shape, dtype) in self._layout.forms("done").items():
            self.row.setdefault(key, blank(self._leading + shape, dtype))
        self._given -= self._layout.after_reset.keys()
        self.finished = self.row["done"][..., 0] if self.row["done"].any() else None

    def _reset(self, mask: np.ndarray) -> None:
        row, everywhere = self.row, np.count_nonzero(mask) == mask.size
        kept = {key: row[key] for key in self._given if key in row}
        fresh = self.env.reset_row(kept if everywhere else row, mask)
        for key, old in row.items():
            if key not in fresh and key not in kept:
                fresh[key] = blank(old.shape, old.dtype)
        if not everywhere:
            fresh = {key: where(mask, new, row[key]) if key in row else new for key, new in fresh.items()}
        self.row, self.finished = {**kept, **fresh}, None

    def _random_in_place_of(self, act: RowPolicy, random: RowPolicy) -> RowPolicy:
        """Random actions, with blanks for the policy's other outputs so that batches keep one layout."""
        blanks: Row = {}

        def stand_in(row: Row) -> Row:
            if not blanks:
                blanks.update({key: blank_like(value) for key, value in act(row).items()})
            drawn = random(row)
            return {**blanks, **{key: _as(value, blanks.get(key, value)) for key, value in drawn.items()}}

        return stand_in

    @torch.no_grad()
    def run(self, steps: int, *, random: bool = False, stop: Callable[[Row, Row], bool | None] | None = None) -> Row:
        """Take up to `steps` steps and return their columns, [*batch, time, ...].

        `stop` sees each step's row and what followed it, and ends the run by returning True.
        """
        if not is_sealed(self.policy) and wiring_of(self.policy) != self._wiring:
            self.use(self.policy, self.graphed)
        act = self._act
        if act is None or random:
            draw = self._own_random() or random_row_policy(self.random_policy, self.batch_size, steps)
            act = draw if act is None else self._random_in_place_of(act, draw)
        before, after = Columns(len(self.batch_size), steps), Columns(len(self.batch_size), steps)
        step_env, actions, leading = self.env.step_row, self._layout.actions, self._leading
        spent, state = self._layout.spent, self._layout.state_keys
        taken = 0
        while taken < steps:
            if self.finished is not None:
                self._reset(self.finished)
            written = act(self.row)
            row = {**self.row, **written}
            fed_back = {key_of(key[1:]): row.pop(key) for key in written if key[0] == "next"}
            check_actions(row, actions, leading)
            if not taken:  # A policy of the wrong kind shows at once.
                check_choices(row, self._layout.choices)
            before.write(taken, row)
            following = step_env(row)
            if fed_back:  # The env has the last word, except on the state that it only carries along.
                following = {**fed_back, **following, **{key: fed_back[key] for key in state if key in fed_back}}
            after.write(taken, following)
            taken += 1
            self.row = {**row, **following}
            for key in spent:
                self.row.pop(key, None)
            if np.count_nonzero(following["done"]):
                self.finished = np.logical_or.reduce(following["done"].reshape(*self.batch_size, -1), -1)
                if self._given:
                    self._given.difference_update(fed_back, written.keys() - state)
            if stop is not None and stop(row, following):
                break
        return self._recorded(before.first(taken) | {under("next", key): x for key, x in after.first(taken).items()})

    def _recorded(self, columns: Row) -> Row:
        return {key: x for key, x in columns.items() if key not in self.unrecorded} if self.unrecorded else columns

    def as_tensordict(self, columns: Row, device: torch.device | None = None) -> TensorDict:
        """Hand columns over, with batch shape [*envs, time]."""
        size = columns["next", "done"].shape[: len(self.batch_size) + 1]
        return to_trajectories(columns, size, device or self.env.device, self._layout.groups)


def join_columns(parts: list[Row], dim: int) -> Row:
    """Concatenate runs along `dim`, with blanks where a run lacks a key."""
    if len(parts) == 1:
        return parts[0]
    columns = {}
    for key, sample in {key: value for part in parts for key, value in part.items()}.items():
        lengths = [part["next", "done"].shape[dim] for part in parts]
        pieces = [
            part[key] if key in part else blank_like(sample, (*sample.shape[:dim], n, *sample.shape[dim + 1 :]))
            for part, n in zip(parts, lengths, strict=True)
        ]
        columns[key] = joined(pieces, dim)
    return columns
