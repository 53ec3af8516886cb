"""The off-policy loop: take a few steps, store them, and make as many updates as they have earned."""

import math
import time
from pathlib import Path

import torch

from canter.collectors import Collector
from canter.data.columns import Row
from canter.data.files import State
from canter.training.agents.task import DONE
from canter.training.algorithms.learner import StepLearner
from canter.training.loop.base import ALONE, LOG_ROWS, Loop, Report
from canter.training.loop.envs import Envs, on_device
from canter.training.loop.updates import Updates
from canter.training.settings.base import AgentSettings
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.sources.replay import OnlineReplay

_MOST_ROUNDS = 64


class OffPolicyLoop(Loop):
    settings: OffPolicySettings

    def __init__(self, envs: Envs, learner: StepLearner[AgentSettings], settings: OffPolicySettings) -> None:
        super().__init__(settings, learner.device)
        self.envs, self.learner, policy = envs, learner, learner.policy
        self.replay = OnlineReplay(envs.task, envs.reward_key, settings, self.device)
        self.updates = Updates(learner, self.replay)
        self._observe = learner.captured(policy.observe, on_gpu=False)
        seen = zip(envs.task.observation_keys, envs.task.observation_specs, strict=True)
        self._observed = dict(seen) if policy.encoder.normalize else {}
        envs.start({ALONE: policy}, settings.rollout_steps, settings.warmup_steps)

    def iterate(self) -> Report:
        updates, collector = self.updates.count, self.envs.pool.collector
        if (
            self.settings.rollout_steps == 1
            and self.steps >= self.settings.warmup_steps
            and isinstance(collector, Collector)
        ):
            returns = self._step_by_step(collector)
        else:
            with self.timing("collect"):
                batch, returns = self.envs.next_batch(self.steps)
            with self.timing("replay"):
                self.replay.store(batch)
            self._learn(batch[DONE].size, {key: batch[key] for key in self._observed})
        return Report(self.updates.metrics(self.steps) if self.updates.count > updates else {}, returns)

    def _learn(self, steps: int, observations: Row) -> None:
        """Follow up on `steps` more steps, which are in replay."""
        settings, start = self.settings, time.perf_counter()
        self.steps += steps
        if observations:
            self._observe(on_device(observations, self.device))
        self.replay.anneal(self.steps / settings.steps)
        self.learner.advance(self.steps - steps, self.steps)
        if self.replay.buffer.storage.has_rows:
            self.learner.anneal(self.remaining)
            with torch.enable_grad():
                self.updates.take(
                    int((self.steps - settings.warmup_steps) * settings.updates_per_step) - self.updates.count
                )
        self.seconds["update"] += time.perf_counter() - start

    def _step_by_step(self, collector: Collector) -> list[float]:
        """Several rounds of one step each, learning inside the rollout loop.

        A round's bookkeeping would cost more than its update, so they share that. They stop where anything else is due.
        """
        settings, envs, learning = self.settings, self.envs.pool.size, self.seconds["update"]
        due = [settings.steps, self.steps + max(settings.steps // LOG_ROWS, 1)]
        due += [(self.steps // every + 1) * every for every in [settings.eval_every] if every]
        rounds = math.ceil((min(step for step in due if step > self.steps) - self.steps) / envs)
        rounds = min(rounds, math.ceil(_MOST_ROUNDS / max(envs * settings.updates_per_step, 1)))

        def learn_from(row: Row, following: Row) -> None:
            self.replay.store_step(row, following)
            self._learn(envs, {key: row[at] for key, at in self._observed.items()})

        with self.timing("collect"):
            returns = self.envs.account_for(collector.step_by_step(rounds, learn_from), self.steps)
        self.seconds["collect"] -= self.seconds["update"] - learning
        return returns

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        return self.envs.evaluate({ALONE: self.learner.policy}, episodes, seed)

    def state_dict(self) -> State:
        counters = {"collector": self.envs.pool.collector.counters(), "updates": self.updates.count}
        return {**self.envs.state_dict(), **self.learner.state_dict(), **counters}

    def save_files(self, checkpoint: Path) -> None:
        self.replay.buffer.dumps(checkpoint / "replay")

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        self.envs.load_state_dict(state, self.steps)
        self.envs.pool.collector.load_counters(state["collector"])
        self.learner.load_state_dict(state)
        self.updates.count = state["updates"]
        self.replay.buffer.loads(checkpoint / "replay")
