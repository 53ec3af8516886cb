"""A trained policy, ready to act."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from canter.data.columns import Row
from canter.envs import ExplorationType, set_exploration_type
from canter.envs.libs.masks import MaskReader
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten, row_policy
from canter.training.agents.normalizer import Normalizer
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.agents.weights import named_weights

_IMPLAUSIBLE = 10.0  # Deviations.


class Agent:
    """`policy` is a TensorDict module from the env's observations to its actions, normalisation included.

    `normalizer` is that of a Gymnasium wrapper in the env. `make_policy` builds a policy of this kind for a task.
    """

    def __init__(
        self,
        policy: Policy,
        normalizer: Normalizer | None = None,
        make_policy: Callable[[Task], Policy] | None = None,
    ) -> None:
        self.policy, self.task, self.normalizer, self._make_policy = policy, policy.task, normalizer, make_policy
        self._act = row_policy(policy, flatten(policy), BatchShape(()), warmup=0)
        self._forms = {key: spec.zero().numpy() for key, spec in self.task.observation_specs.items()}
        self._read_mask, self._masks = MaskReader(self.task.action_specs), self.task.action_masks()
        self._taken_as_raw: bool | None = None
        self._warned = False

    def act(
        self, observation: object, deterministic: bool = True, *, mask: object = None, raw: bool | None = None
    ) -> Any:
        """The action for one `observation`, both as the Gymnasium env has them. Unless `deterministic`, it explores.

        `mask` rules actions out, in any form that training takes. If the env had Gymnasium's NormalizeObservation,
        `raw` says that the observation comes from beneath it, and is to be normalised by training's statistics.
        For a Canter env, several leaves come and go as a dict, and a lone one as an array. A one-hot
        leaf is its index.
        """
        if mask is not None and self.task.apart is None:
            return self._obeying.act(observation, deterministic, mask=mask, raw=raw)
        row = self._row(observation if self.normalizer is None else self._normalized(observation, raw))
        if self.task.apart is not None:
            row[self.task.apart] = self._read_mask(mask)
            if mask is None and not self._warned:
                self._warned = True
                warnings.warn("This agent learnt under an action mask. Give act the env's, as mask=.", stacklevel=2)
        if self.task.masks and not self._masks.allows_any(*[torch.from_numpy(row[key]) for key in self.task.masks]):
            raise InputError("The action mask allows no action.")
        mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with torch.no_grad(), set_exploration_type(mode):
            return self.task.actions.read(self._act(row), ...)

    def _row(self, observation: object) -> Row:
        row = {key: np.empty_like(form) for key, form in self._forms.items()}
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

    def _normalized(self, observation: object, raw: bool | None) -> object:
        assert self.normalizer is not None
        if raw is False or (raw is None and self.normalizer.obstacle):
            return observation
        if self.normalizer.obstacle:
            raise InputError(f"{self.normalizer.obstacle} lies above NormalizeObservation, so raw cannot be honoured.")
        (row,) = self._row(observation).values()
        normalized = self.normalizer(torch.from_numpy(np.array(observation, np.float64))).numpy()
        if raw is None and self._taken_as_raw is None:
            # A wrapper's first outputs are near 0, so this takes for raw only what can be nothing else.
            self._taken_as_raw = bool(np.abs(row).max() > _IMPLAUSIBLE)
            warnings.warn(
                "This agent learnt under NormalizeObservation, and takes these observations to be "
                f"{'raw' if self._taken_as_raw else 'normalised already'}. For the statistics of training, "
                "leave the wrapper out and pass raw=True. Otherwise pass raw=False.",
                stacklevel=3,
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
