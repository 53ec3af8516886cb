"""The rollout loop's steps for an env on tensors, whose rows never leave its device."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from canter import graphs
from canter.data.columns import Row, blank_like, filled, in_form_of, where
from canter.data.keys import Key, Leaves, key_of, under
from canter.envs.overrides import has_public_overrides
from canter.envs.rollout import Policy, Rollout, check_actions, check_choices
from canter.envs.spec_set import ANEW, UNSEEN, RowEnv, as_mask
from canter.graphs.cpu import Replayed, is_sealed
from canter.modules.program import BatchShape, RowPolicy, Step, inputs_of, row_policy, wiring_of
from canter.modules.program.rows import device_of
from canter.modules.random_policy import lacking_dims, random_actions

Advance = Callable[[Leaves, Tensor | None, object], tuple[Leaves, Leaves]]


def wants_gradients(env: RowEnv, policy: Policy | None, given: Leaves) -> bool:
    """Whether any could be asked for: of the policy, of what the user has given, or of the env's own tensors."""
    if not torch.is_grad_enabled():
        return False
    if not any(spec.dtype.is_floating_point for spec in env.row_layout.leaves("action").values()):
        policy = None  # A choice passes none on.
    if policy is not None and not isinstance(policy, nn.Module) and not hasattr(policy, "action_spec"):
        return True  # A function may hold anything.
    holders = [policy, *given.values(), *vars(env).values(), *vars(vars(env).get("base_env", env)).values()]
    tensors = [x for held in holders for x in (held.parameters() if isinstance(held, nn.Module) else [held])]
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


@contextlib.contextmanager
def _detaching() -> Iterator[None]:
    """An env or a transform that works in NumPy reads tensors as if they had no gradients, and passes none on.

    A `TorchFunctionMode` would do too, but would slow every other operation by half.
    """
    names = [name for name in ("numpy", "__float__") if name not in vars(Tensor)]  # Or else an outer call has.
    for name in names:
        setattr(Tensor, name, _on_detached(getattr(Tensor, name)))
    try:
        yield
    finally:
        for name in names:
            delattr(Tensor, name)


def _on_detached(method: Callable[..., object]) -> Callable[..., object]:
    return lambda tensor, **options: method(tensor.detach(), **options)


class TensorRollout(Rollout):
    """Its rows and columns hold tensors. With `gradients`, those pass through the policy and the env.

    Unless it is `watched`, an env that resets by mask is stepped without a look at whether anything has finished.
    """

    def __init__(
        self,
        env: RowEnv,
        policy: Policy | None = None,
        given: Leaves | None = None,
        batch_size: torch.Size | None = None,
        *,
        gradients: bool = False,
        watched: bool = False,
        trusting: bool = False,
    ) -> None:
        self._gradients, self._blind = gradients, env.resets_by_mask and not watched
        self._like = torch.empty(0, device=env.device)
        self._ended: Tensor | None = None  # The rows that the last step finished, if it is blind.
        self._replay: Advance | None = None
        start: Leaves = {key: in_form_of(self._like, x) for key, x in (given or {}).items()}
        super().__init__(env, policy, start, batch_size, trusting=trusting)

    def use(self, policy: Policy | None, graphed: bool = False) -> None:
        self._replay = None
        super().use(policy, graphed)

    def _acting(self, policy: Policy, steps: list[Step], batch: BatchShape, graphed: bool) -> RowPolicy:
        device, env = self._like.device, self.env
        whole = (
            self._blind
            and env.capturable
            and not has_public_overrides(env)
            and inputs_of(steps) is not None
            and device_of(policy) == device
        )
        whole = whole and graphed and not self._gradients and (device.type in graphs.RECORDERS or is_sealed(policy))
        eager, compiling = whole or self._gradients, None if whole else self.compiling
        act = row_policy(policy, steps, batch, graphed, rows_on=device, eager=eager, compiling=compiling)
        if whole:  # The function holds nothing that holds it, so a graph is freed as soon as this is.
            advance = partial(_advance, env, act, frozenset(), self._leading)
            in_gpu = device.type in graphs.RECORDERS
            self._replay = graphs.capture(advance, device) if in_gpu else Replayed(advance, 3, sealed=True)
        return act

    def restart(self, rows: np.ndarray | None = None) -> None:
        super().restart(rows)
        self._ended = None

    def carry_on(self) -> None:
        row: Leaves = self.row
        for key, (shape, dtype) in self._layout.forms("done").items():
            row.setdefault(key, filled(self._like, self._leading + shape, dtype))
        super().carry_on()

    def _reset(self, mask: np.ndarray) -> None:
        rows = in_form_of(self._like, mask)
        self.row, self.finished = _reset(self.env, self.row, rows, self._given, bool(mask.all())), None

    def _random_actions(self, row: Leaves) -> Leaves:
        policy = self.random_policy
        drawn = random_actions(policy, row, lacking_dims(policy.specs, self.batch_size))
        return {key: in_form_of(self._like, value) for key, value in drawn.items()}

    def run(self, steps: int, *, random: bool = False, stop: Callable[[Row, Row], bool | None] | None = None) -> Row:
        if not is_sealed(self.policy) and wiring_of(self.policy) != self._wiring:
            self.use(self.policy, self.graphed)
        act = self._act
        if act is None or random:
            draw = self._own_random() or self._random_actions
            act = draw if act is None else self._random_in_place_of(act, draw)
        replay = None if random or self._given else self._replay
        rows: list[Leaves] = []
        with torch.set_grad_enabled(self._gradients), _detaching() if self._gradients else contextlib.nullcontext():
            while len(rows) < steps:
                if self.finished is not None:
                    self._reset(self.finished)
                advance = replay or partial(_advance, self.env, act, frozenset(self._given), self._leading)
                row, following = advance(self.row, self._ended, interaction_type())
                if not rows:  # A policy of the wrong kind shows at once.
                    check_choices(row, self._layout.choices)
                rows.append({**row, **{under("next", key): value for key, value in following.items()}})
                self._move_on(row, following)
                if stop is not None and stop(row, following):
                    break
            columns = _stacked(rows, len(self.batch_size))
        given = [columns.get(under("next", key)) for key in (*self._layout.after_step, *self._layout.state_keys)]
        if self._gradients and not any(isinstance(column, Tensor) and column.requires_grad for column in given):
            # The env is not in torch, so no gradient passes it.
            columns = {key: x.detach() if isinstance(x, Tensor) else x for key, x in columns.items()}
        return self._recorded(columns)

    def _move_on(self, row: Leaves, following: Leaves) -> None:
        state, before = self._layout.state_keys, self.row
        if self._given:  # What the policy writes does not outlive a reset.
            self._given -= {key for key in self._given if key not in state and row.get(key) is not before.get(key)}
        self.row = {key: value for key, value in {**row, **following}.items() if key not in self._layout.spent}
        ended = following["done"].reshape(*self.batch_size, -1).any(-1)
        if self._blind:
            self._ended = ended
        elif ended.any():
            self.finished = ended


def _reset(env: RowEnv, row: Leaves, mask: Tensor, given: set[Key] | frozenset[Key], everywhere: bool) -> Leaves:
    kept = {key: row[key] for key in given if key in row}
    shown: Leaves = {**kept, ANEW: mask} if everywhere else row
    fresh: Leaves = env.reset_row(shown, as_mask(mask))
    fresh |= {key: blank_like(old) for key, old in row.items() if key not in (*fresh, *kept, UNSEEN)}
    if not everywhere:
        fresh = {key: where(mask, new, row[key]) if key in row else new for key, new in fresh.items()}
    return {**kept, **fresh}


def _advance(
    env: RowEnv,
    act: RowPolicy,
    given: frozenset[Key],
    leading: tuple[int, ...],
    row: Leaves,
    ended: Tensor | None,
    _: object,
) -> tuple[Leaves, Leaves]:
    """Reset what has `ended`, act and step. The last argument gives each mode of exploration a graph of its own."""
    if ended is not None:
        row = _reset(env, {**row, UNSEEN: ended}, ended, given, False)
    written, layout = act(row), env.row_layout
    row = {**row, **written}
    fed_back = {key_of(key[1:]): row.pop(key) for key in written if key[0] == "next"}
    check_actions(row, layout.actions, leading)
    # The env has the last word, except on the state that it only carries along.
    carried = {key: fed_back[key] for key in layout.state_keys if key in fed_back}
    return row, {**fed_back, **env.step_row(row), **carried}


def _stacked(rows: list[Leaves], dim: int) -> Leaves:
    """With blanks for the steps that lack a key."""
    columns: Leaves = {}
    for key, sample in {key: value for row in rows for key, value in row.items()}.items():
        steps = [row[key] if key in row else blank_like(sample) for row in rows]
        if changed := [step.shape for step in steps if step.shape != steps[0].shape]:
            raise ValueError(f"{key!r} changed shape from {list(steps[0].shape)} to {list(changed[0])}.")
        columns[key] = torch.stack(steps, dim) if isinstance(sample, Tensor) else np.stack(steps, dim)
    return columns
