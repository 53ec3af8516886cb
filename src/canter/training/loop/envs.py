"""A run's envs, when each has one agent: collecting from them, evaluating in copies, and their saved state."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from canter.data.columns import Row
from canter.data.files import State
from canter.data.keys import Leaves, under
from canter.envs import EnvBase
from canter.envs.seeding import derive_seeds
from canter.errors import InputError
from canter.training.agents.policy import Policy
from canter.training.agents.task import DONE, REWARD, Task
from canter.training.loop.base import ALONE, check_finite
from canter.training.loop.evaluation import EpisodeTracker, play
from canter.training.settings.base import AgentSettings
from canter.training.sources.envs import EnvSource, make_batch
from canter.training.sources.pool import Pool

_EVAL_ENVS = 20


@dataclass
class Experience:
    """What a round of collecting gave. `batches` and `returns` are by the names of the groups."""

    steps: int
    batches: dict[str, Leaves]
    returns: dict[str, list[float]]
    metrics: dict[str, float] = field(default_factory=dict)


def on_device(batch: Row, device: torch.device) -> Leaves:
    return {key: torch.from_numpy(column).to(device) for key, column in batch.items()}


class Envs:
    def __init__(self, source: EnvSource, settings: AgentSettings, count: int, stack: contextlib.ExitStack) -> None:
        self.source, self.settings = source, settings
        self.pool = stack.enter_context(contextlib.closing(Pool(partial(make_batch, source), count, settings)))
        env = self.pool.env
        if len(env.reward_keys) != 1 or env.reward_spec.shape.numel() != env.batch_size.numel():
            raise InputError(f"Training needs one reward a step, but the env has {env.full_reward_spec}.")
        self.task, self.reward_key = Task.of(env), env.reward_key
        self.tasks, self._keys = {ALONE: self.task}, self.task.transition_keys(self.reward_key)
        observed = [key for name in self.task.observation_specs for key in (under("next", name), name)]
        self._checked = [self._keys[REWARD], *observed]

    def start(self, policies: Mapping[str, Policy], steps: int, random_frames: int = 0) -> None:
        """Get ready to collect `steps` steps of each env at a time."""
        self._policy = policies[ALONE]
        self.pool.start(self._policy, steps, random_frames)
        self._seed(0)

    def _seed(self, steps: int) -> None:
        self.pool.seed(derive_seeds(self.settings.seed, 1, steps)[0])
        self._episodes = EpisodeTracker()

    def next_batch(self, steps: int) -> tuple[Row, list[float]]:
        """The batch that follows `steps` steps, [envs, time, ...], and the returns of the episodes that ended in it."""
        self.pool.collector.update_policy_weights_()
        columns = self.pool.collector.next_columns()
        returns = self.account_for(columns, steps + columns[DONE].size)
        return {key: columns[at] for key, at in (self._keys | self._policy.stored).items()}, returns

    def account_for(self, columns: Row, steps: int) -> list[float]:
        check_finite({key: columns[key] for key in self._checked}, steps)
        return self._episodes.finished(columns[self._keys[REWARD]], columns[DONE])

    def collect(self, steps: int) -> Experience:
        batch, returns = self.next_batch(steps)
        return Experience(batch[DONE].size, {ALONE: on_device(batch, self._policy.device)}, {ALONE: returns})

    def evaluate(self, policies: Mapping[str, Policy], episodes: int, seed: int) -> list[float]:
        return play_anew(self.source, self.settings, policies[ALONE], self.pool.state_dict(), episodes, seed)

    def state_dict(self) -> State:
        return {"task": self.task.state(), "env": self.pool.state_dict()}

    def load_state_dict(self, state: State, steps: int) -> None:
        Task.from_state(state["task"]).check_same(self.task)
        try:
            self.pool.load_state_dict(state["env"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"The checkpoint's env does not fit config.toml: {' '.join(str(error).split())}"
            ) from error
        self._seed(steps)


@contextlib.contextmanager
def playing(source: EnvSource, count: int, task: Task, learnt: State) -> Iterator[EnvBase]:
    """New envs for a trained policy, checked against its task. `learnt` is the training envs' state dict."""
    with contextlib.closing(make_batch(source, count)) as env:
        task.check_same(Task.of(env))
        if any(learnt.values()):
            env.load_state_dict(learnt)
        yield env


def play_anew(
    source: EnvSource, settings: AgentSettings, policy: Policy, learnt: State, episodes: int, seed: int
) -> list[float]:
    # No more envs than training had, so that each can take over one's normaliser.
    count = min(episodes, _EVAL_ENVS, len(learnt) if any(learnt.values()) else _EVAL_ENVS)
    with playing(source, count, policy.task, learnt) as env:
        return play(env, policy, episodes, seed, settings.eval_max_steps)
