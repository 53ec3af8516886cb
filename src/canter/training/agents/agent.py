"""A trained policy, ready to act."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from canter.data.columns import Row
from canter.data.keys import Leaves
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.libs.frames import Frames
from canter.envs.libs.masks import MASK, MaskReader, mask_in
from canter.envs.libs.spaces import Codec
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten, row_policy, run
from canter.training.agents.decoders import DiscreteAction
from canter.training.agents.memory import NEXT_STATE, STATE
from canter.training.agents.normalizer import Normalizer
from canter.training.agents.policy import PRIVILEGED, Policy
from canter.training.agents.probabilities import probabilities_of
from canter.training.agents.task import Task
from canter.training.agents.values import Critics
from canter.training.agents.weights import named_weights

_IMPLAUSIBLE = 10.0  # Deviations.


class Agent:
    """`policy` is a TensorDict module from the env's observations to its actions, normalisation included.

    `normalizer` is that of a Gymnasium wrapper in the env. `make_policy` builds a policy of this kind for a task.
    `critics` give values, and `frame_stack` is the run's setting.
    """

    def __init__(
        self,
        policy: Policy,
        normalizer: Normalizer | None = None,
        make_policy: Callable[[Task], Policy] | None = None,
        critics: Critics | None = None,
        frame_stack: int = 1,
    ) -> None:
        self.policy, self.task, self.normalizer, self._make_policy = policy, policy.task, normalizer, make_policy
        self._critics, self._frame_stack = critics, frame_stack
        self._frames = Frames(self.task.seen, frame_stack) if frame_stack > 1 else None
        self._act = row_policy(policy, flatten(policy), BatchShape(()), warmup=0)
        self._forms = {key: spec.zero().numpy() for key, spec in self.task.observation_specs.items()}
        self._read_mask, self._masks = MaskReader(self.task.action_specs), self.task.action_masks()
        self._taken_as_raw: bool | None = None
        self._warned = False
        self._state: np.ndarray | None = None  # The memory's, for `act`.
        self._states: np.ndarray | None = None  # And for `act_batch`.

    def __reduce__(self) -> tuple[type["Agent"], tuple[object, ...]]:
        return Agent, (self.policy, self.normalizer, self._make_policy, self._critics, self._frame_stack)

    def act(
        self, observation: object, deterministic: bool = True, *, mask: object = None, raw: bool | None = None
    ) -> Any:
        """The action for one `observation`, both as the Gymnasium env has them. Unless `deterministic`, it explores.

        `mask` rules actions out, in any form that training takes. If the env had Gymnasium's NormalizeObservation,
        `raw` says that the observation comes from beneath it, and is to be normalised by training's statistics.
        For a Canter env, several leaves come and go as a dict, and a lone one as an array. A one-hot
        leaf is its index. An agent that learnt with `frame_stack` takes a stack, or stacks single frames itself.
        One with a memory takes each call for the next step of an episode, until `reset`.
        """
        observation = _as_learnt(self.task.seen, observation)
        if self._frames is not None and self._frames.is_frame(observation):
            observation = self._frames.push(observation)
        agent = self._for(mask)
        row = agent._row(observation, mask, raw)
        with torch.no_grad(), _exploring(not deterministic):
            written = agent._act(row if self.policy.recurrent is None else {**row, **self._recalled(self._state, ())})
        if self.policy.recurrent is not None:
            self._state = written[self.policy.stored[NEXT_STATE]].copy()
        return self.task.actions.read(written, ...)

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Start an episode: clear the memory, and forget the frames that `act` has been given.

        With `ended`, a flag for `act` or one for each row of `act_batch`, only those that are set start one.
        """
        flags = np.ones(1, bool) if ended is None else np.asarray(_on_host(ended)).ravel()
        rows = 1 if ended is None or self._states is None else len(self._states)
        if not np.isin(flags, (0, 1)).all() or (
            len(flags) != rows and (self._states is not None or self._state is not None)
        ):
            raise InputError(f"reset takes a flag for each of the {rows} episodes under way, not {ended!r:.60}.")
        if ended is not None and self._states is not None:
            self._states[flags.astype(bool)] = 0
        elif flags.all():
            self._state = self._states = None
            if self._frames is not None:
                self._frames.clear()

    def _recalled(self, state: np.ndarray | None, size: tuple[int, ...]) -> Row:
        if (memory := self.policy.recurrent) is None:
            return {}
        if state is not None and state.shape[:-1] != size:
            raise InputError(f"This agent remembers {len(state)} episodes, not {size[0]}. Call reset() first.")
        return {self.policy.stored[STATE]: np.zeros((*size, memory.size), np.float32) if state is None else state}

    def act_batch(
        self, observations: object, deterministic: bool = True, *, mask: object = None, raw: bool | None = None
    ) -> Any:
        """Actions as a vector env takes them, for `observations` as it gives them, or for a list of single ones.

        `mask` has one for each observation. `deterministic` and `raw` are as for `act`. A memory is kept for each row.
        """
        agent, (observations, size) = self._for(mask), self._batch(observations)
        row = {**agent._row(observations, mask, raw, size), **self._recalled(self._states, size)}
        values: Leaves = {key: torch.from_numpy(x) for key, x in row.items()}
        with torch.no_grad(), _exploring(not deterministic):
            run(flatten(agent.policy), values, BatchShape(size))
        if self.policy.recurrent is not None:
            self._states = values[self.policy.stored[NEXT_STATE]].numpy()
        return self.task.actions.read({key: values[key].numpy() for key in self.task.action_specs}, ...)

    def value(self, observation: object, *, mask: object = None, raw: bool | None = None) -> float:
        """The discounted return that the critics expect from `observation`. `mask` and `raw` are as for `act`.

        From Q-values, that is the greatest allowed one, or the least of the critics' for the deterministic action.
        A memory is read as `act` would read it next, here and in `q_values` and `probabilities`, and is not changed.
        """
        with torch.no_grad():
            return self._valuing().value(self._seen(observation, mask, raw) | self._privileged(observation)).item()

    def q_values(
        self, observation: object, action: object = None, *, mask: object = None, raw: bool | None = None
    ) -> np.ndarray:
        """From `observation`: Q for each discrete action, or each critic's for `action`, by default the agent's own.

        What `mask` forbids is -inf, and several choices have a dimension each. `raw` is as for `act`.
        """
        values, decoder = self._seen(observation, mask, raw) | self._privileged(observation), self.policy.decoder
        if action is not None:
            taken = {key: spec.zero().numpy() for key, spec in self.task.action_specs.items()}
            try:
                self.task.actions.write(action, taken, ...)
            except InputError as error:
                raise InputError(str(error).replace("The observation", "The action")) from None
            values.update(zip(decoder.draws, decoder.encode([*map(torch.from_numpy, taken.values())]), strict=True))
        with torch.no_grad():
            found = self._valuing().q_values(values)
        if isinstance(decoder, DiscreteAction):
            found = found.reshape(decoder.counts) if action is None else found[values[decoder.draws[0]]]
        return found.numpy()

    def probabilities(self, observation: object, *, mask: object = None, raw: bool | None = None) -> Any:
        """The chance of each option of a discrete action from `observation`, while the agent explores.

        A choice has an array, several have a list of those, and a Dict or Tuple has them in its own form, with None
        for a continuous part. `mask` and `raw` are as for `act`.
        """
        with torch.no_grad():
            return probabilities_of(self._for(mask).policy, self._seen(observation, mask, raw))

    def _batch(self, observations: object) -> tuple[object, tuple[int, ...]]:
        """As a vector env has them, and their number."""
        seen = self.task.seen
        observations = _as_learnt(seen, observations)
        if isinstance(observations, list) and not observations:
            raise InputError("act_batch needs at least one observation.")
        try:
            if isinstance(observations, list):
                observations = seen.joined([np.stack(x) for x in zip(*map(seen.leaves, observations), strict=True)])
            size = np.shape(seen.leaves(observations)[0])[:1]
        except InputError:
            raise
        except ValueError:
            raise InputError("act_batch takes observations of one shape, and no info beside them.") from None
        if not size:
            raise InputError("act_batch takes a batch of observations. For a single one, use act.")
        return observations, size

    def _valuing(self) -> Critics:
        if self._critics is None:
            raise InputError("This agent was made without its critics. Load it with canter.load.")
        return self._critics

    def _seen(self, observation: object, mask: object, raw: bool | None) -> Leaves:
        """All that the actor reads and writes as it acts deterministically."""
        agent = self._for(mask)
        row = agent._row(_as_learnt(self.task.seen, observation), mask, raw)
        with torch.no_grad(), _exploring(False):
            state = None if self._state is None else torch.from_numpy(self._state)
            values = agent.policy.module.inputs([torch.from_numpy(value) for value in row.values()], state)
            return run(flatten(agent.policy.actor), values, BatchShape(()))

    def _privileged(self, observation: object) -> Leaves:
        if (task := self.task.privileged) is None or self.policy.privileged is None:
            return {}
        row = {key: spec.zero().numpy() for key, spec in task.observation_specs.items()}
        try:
            task.seen.write(_as_learnt(task.seen, observation), row, ...)
        except InputError as error:
            raise InputError(f"This agent's critics see {list(row)}, so a value needs those too. {error}") from None
        return {PRIVILEGED: self.policy.privileged(*map(torch.from_numpy, row.values()))}

    def _for(self, mask: object) -> "Agent":
        return self._obeying if mask is not None and self.task.apart is None else self

    def _row(self, observation: object, mask: object, raw: bool | None, size: tuple[int, ...] = ()) -> Row:
        if raw and self.normalizer is None:
            raise InputError("raw needs the statistics of a NormalizeObservation, and this run has none.")
        row = self._written(observation if self.normalizer is None else self._normalized(observation, raw, size), size)
        if self.task.apart is not None:
            row[self.task.apart][...] = self._read_masks(mask, size[0]) if size else self._read_mask(mask)
            if mask is None and not self._warned:
                self._warned = True
                warnings.warn("This agent learnt under an action mask. Give act the env's, as mask=.", stacklevel=3)
        if self.task.masks and not self._masks.allows_any(*[torch.from_numpy(row[at]) for at in self.task.masks]).all():
            raise InputError("The action mask allows no action.")
        return row

    def _read_masks(self, masks: object, count: int) -> list[np.ndarray]:
        if isinstance(masks, list | tuple | np.ndarray | torch.Tensor):
            if len(masks) != count:
                raise InputError(f"There are {count} observations, but masks for {len(masks)}.")
            return [self._read_mask(mask) for mask in masks]
        return [self._read_mask(None if masks is None else mask_in({MASK: masks}, index)) for index in range(count)]

    def _written(self, observation: object, size: tuple[int, ...]) -> Row:
        row = {key: np.zeros((*size, *form.shape), form.dtype) for key, form in self._forms.items()}
        try:
            self.task.seen.write(observation, row, ...)
        except InputError as error:
            if isinstance(observation, tuple) and len(observation) in (2, 5) and isinstance(observation[-1], Mapping):
                raise InputError("act takes the observation alone, not the tuple that also holds the info.") from error
            raise
        for key, value in row.items():
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                raise InputError(f"The observation {key!r} holds a NaN or an infinity, and must be finite.")
        return row

    def _normalized(self, observation: object, raw: bool | None, size: tuple[int, ...]) -> object:
        assert self.normalizer is not None
        if raw is False or (raw is None and self.normalizer.obstacle):
            return observation
        if self.normalizer.obstacle:
            raise InputError(f"{self.normalizer.obstacle} lies above NormalizeObservation, so raw cannot be honoured.")
        row, *_ = self._written(observation, size).values()
        normalized = self.normalizer(torch.from_numpy(np.array(observation, np.float64))).numpy()
        if raw is None and self._taken_as_raw is None:
            # A wrapper's first outputs are near 0, so this takes for raw only what can be nothing else.
            self._taken_as_raw = bool(np.abs(row).max() > _IMPLAUSIBLE)
            warnings.warn(
                "This agent learnt under NormalizeObservation, and takes these observations to be "
                f"{'raw' if self._taken_as_raw else 'normalised already'}. For the statistics of training, "
                "leave the wrapper out and pass raw=True. Otherwise pass raw=False.",
                stacklevel=4,
            )
        return normalized if raw or self._taken_as_raw else observation

    @cached_property
    def _obeying(self) -> "Agent":
        """One with the same weights that takes a mask beside the observation."""
        if self._make_policy is None or not self._read_mask.width:
            raise InputError(
                "This agent takes no mask: it has no discrete action, or has its masks in its observation."
            )
        with torch.random.fork_rng(devices=[]):
            policy = self._make_policy(self.task.with_mask_apart()).eval()
        own = named_weights(self.policy)
        for name, tensor in named_weights(policy).items():
            tensor.data = own[name].data
        return Agent(policy, self.normalizer)


def _as_learnt(seen: Codec, observation: object) -> object:
    """On the host. A lone entry may come with or without the dictionary around it."""
    first, *others = seen.parts
    if isinstance(observation, Mapping):
        if not (others or first.path) and first.key in observation:
            return _as_learnt(seen, observation[first.key])
        return {name: _on_host(value) for name, value in observation.items()}
    is_lone = not others and len(first.path) == 1 and isinstance(first.path[0], str)
    return (
        {first.path[0]: _on_host(observation)}
        if is_lone and isinstance(observation, np.ndarray | torch.Tensor)
        else _on_host(observation)
    )


def _on_host(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _on_host(part) for name, part in value.items()}
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def _exploring(explores: bool) -> set_exploration_type:
    return set_exploration_type(ExplorationType.RANDOM if explores else ExplorationType.DETERMINISTIC)
