"""A trained policy, ready to act."""

from typing import Any

import numpy as np
import torch

from canter.envs import ExplorationType, set_exploration_type
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten, row_policy
from canter.training.agents.policy import Policy


class Agent:
    """`policy` is a TensorDict module from the env's observations to its actions, normalisation included."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.task = policy, policy.task
        self._act = row_policy(policy, flatten(policy), BatchShape(()), warmup=0)
        self._forms = {key: spec.zero().numpy() for key, spec in self.task.observation_specs.items()}

    def act(self, observation: object, deterministic: bool = True) -> Any:
        """The action for one `observation`, both as the Gymnasium env has them. Unless `deterministic`, it explores.

        For a Canter env, several leaves come and go as a dict, and a lone one as an array. A one-hot
        leaf is its index.
        """
        row = {key: np.empty_like(form) for key, form in self._forms.items()}
        try:
            self.task.observations.write(observation, row, ...)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            wanted = {part.path: part.spec for part in self.task.observations.parts}
            raise InputError(f"The observation does not fit {wanted.get((), wanted)}: {error!r}.") from error
        mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with torch.no_grad(), set_exploration_type(mode):
            return self.task.actions.read(self._act(row), ...)
