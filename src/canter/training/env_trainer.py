"""What trainers of a policy for an env share: envs, evaluation, and saving the policy with its task."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from canter.collectors.collector import BaseCollector, Collector
from canter.data.columns import Row
from canter.data.keys import Leaves, under
from canter.envs import EnvBase
from canter.envs.seeding import derive_seeds
from canter.errors import InputError
from canter.graphs.cpu import seal
from canter.training.agent import Agent
from canter.training.episodes import EpisodeTracker, evaluate
from canter.training.networks import Policy
from canter.training.sources import make_batch
from canter.training.task import Task
from canter.training.trainer import Trainer
from canter.training.weights import load_policy
from canter.training.workers import WorkerEnvs

_EVAL_ENVS = 20


class EnvTrainer(Trainer):
    """Subclasses write `make_policy` and `iterate`, and add their weights and optimiser to the state dict."""

    def __init__(self, source: Any, settings: Any, num_envs: int) -> None:
        super().__init__(source, settings)
        remote = settings.workers or settings.ray
        self.env = WorkerEnvs(source, settings, num_envs) if remote else make_batch(source, num_envs)
        if len(self.env.reward_keys) != 1 or self.env.reward_spec.shape.numel() != self.env.batch_size.numel():
            raise InputError(f"Training needs one reward a step, but the env has {self.env.full_reward_spec}.")
        self.task = self.env.task if isinstance(self.env, WorkerEnvs) else Task.of(self.env)
        self.policy = self.make_policy(self.task, settings).to(self.device)
        seal(self.policy)
        self._reward_key = under("next", self.env.reward_key)
        observed = [key for name in self.task.observation_specs for key in (under("next", name), name)]
        self._checked = [("next", "reward"), *observed]
        self._seed_env()

    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        """The untrained policy. Raises an InputError if the algorithm does not fit the task."""
        raise NotImplementedError

    def parts(self) -> dict[str, Any]:
        """What else has a state dict to save, besides the env. Weights are saved by name, and not here."""
        return {}

    def _seed_env(self) -> None:
        # A simulator's state is not saved, so a resumed run starts new episodes, from seeds of its own.
        self.env._set_seed(derive_seeds(self.settings.seed, 1, self.steps)[0])
        self._episodes = EpisodeTracker()

    def make_collector(self, policy: Any, steps: int, **options: Any) -> BaseCollector:
        """A collector of `steps` steps of each env at a time. Workers act with a copy of the policy."""
        options.update(frames_per_batch=steps * self.env.batch_size.numel())
        if isinstance(self.env, WorkerEnvs):
            return self.env.start(policy, **options)
        return Collector(self.env, policy, cudagraph_policy=self.settings.graphs, **options)

    def collect(self, collector: BaseCollector) -> tuple[Row, list[float]]:
        """The next batch's columns, [envs, time, ...], and the returns of the episodes that ended in it."""
        with self.timing("collect"):
            collector.update_policy_weights_()
            columns = collector.next_columns()
            self.steps += columns["next", "done"].size
            return columns, self.account_for(columns)

    def account_for(self, columns: Row) -> list[float]:
        """Check a batch, give its reward the usual key, and find the returns of the episodes that ended in it."""
        reward = columns["next", "reward"] = columns.pop(self._reward_key)
        self.check_finite({key: columns[key] for key in self._checked})
        return self._episodes.finished(
            reward.reshape(len(reward), -1), columns["next", "done"].reshape(len(reward), -1)
        )

    def on_device(self, columns: Row) -> Leaves:
        return {key: torch.from_numpy(x).to(self.device) for key, x in columns.items() if not x.dtype.hasobject}

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        return _play(self.source, self.settings, self.task, self.policy, self.env.state_dict(), episodes, seed)

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task.state(), **{name: part.state_dict() for name, part in self._saved().items()}}

    def _saved(self) -> dict[str, Any]:
        parts = {"env": self.env, **self.parts()}
        return {name: _Counters(part) if isinstance(part, BaseCollector) else part for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Task.from_state(state["task"]).check_same(self.task)
        for name, part in self._saved().items():
            _restore(part, state, name)
        self._seed_env()

    def close(self) -> None:
        if hasattr(self, "env"):
            self.env.close()

    @classmethod
    def load_agent(cls, settings: Any, state: dict[str, Any], checkpoint: Path) -> Agent:
        task = Task.from_state(state["task"])
        policy = cls.make_policy(task, settings)
        load_policy(policy, state["weights"])
        return Agent(policy.eval(), task)

    @classmethod
    def evaluate_saved(
        cls, source: Any, settings: Any, state: dict[str, Any], checkpoint: Path, episodes: int, seed: int
    ) -> list[float]:
        agent = cls.load_agent(settings, state, checkpoint)
        return _play(source, settings, agent.task, agent.policy, state["env"], episodes, seed)


class _Counters:
    """A collector's state without its env's, which is saved once, in a form that any number of workers can load."""

    def __init__(self, collector: BaseCollector) -> None:
        self.state_dict, self.load_state_dict = collector.counters, collector.load_counters


def _restore(part: Any, state: dict[str, Any], name: str) -> None:
    try:
        part.load_state_dict(state[name])
    except (KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"The checkpoint's {name} does not fit config.toml: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def playing(source: Any, count: int, task: Task, learnt: Any) -> Iterator[EnvBase]:
    """New envs for a trained policy, checked against its task. `learnt` is the training envs' state dict."""
    with contextlib.closing(make_batch(source, count)) as env:
        task.check_same(Task.of(env))
        if any(learnt.values()):
            env.load_state_dict(learnt)
        yield env


def _play(source: Any, settings: Any, task: Task, policy: Policy, learnt: Any, episodes: int, seed: int) -> list[float]:
    # No more envs than training had, so that each can take over one's normaliser.
    count = min(episodes, _EVAL_ENVS, len(learnt) if any(learnt.values()) else _EVAL_ENVS)
    with playing(source, count, task, learnt) as env:
        return evaluate(env, policy, episodes, seed, settings.eval_max_steps)
