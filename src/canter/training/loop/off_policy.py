"""The off-policy loop: take a few steps, store them, and make as many updates as they have earned."""

import math
import time
import warnings
from pathlib import Path

import numpy as np
import torch

from canter.collectors import Collector
from canter.data.columns import Row, copied, to_leaf
from canter.data.files import State
from canter.errors import InputError
from canter.processes import ranks
from canter.training.agents.noise import NOISE
from canter.training.agents.policy import Policy
from canter.training.agents.task import DONE, REWARD
from canter.training.algorithms.learner import StepLearner
from canter.training.loop.base import ALONE, LOG_ROWS, REPLAY, ROWS, Loop, Report
from canter.training.loop.envs import Envs, on_device
from canter.training.loop.episodes import Episode
from canter.training.loop.updates import Updates
from canter.training.settings.base import AgentSettings
from canter.training.settings.off_policy import OffPolicySettings
from canter.training.sources.goals import Judge
from canter.training.sources.hindsight import HindsightReplay
from canter.training.sources.replay import OnlineReplay
from canter.training.sources.sequences import SequenceReplay
from canter.training.sources.shards import deal, shard_in

_MOST_ROUNDS = 64


def _replay(envs: Envs, policy: Policy, settings: OffPolicySettings) -> OnlineReplay:
    if settings.her:
        return HindsightReplay(envs.task, envs.reward_key, settings, policy.device, Judge(envs.open_one(), envs.task))
    if policy.recurrent is not None:
        return SequenceReplay(envs.task, envs.reward_key, settings, policy.device, policy.recurrent)
    return OnlineReplay(envs.task, envs.reward_key, settings, policy.device)


class OffPolicyLoop(Loop):
    settings: OffPolicySettings

    def __init__(self, envs: Envs, learner: StepLearner[AgentSettings], settings: OffPolicySettings) -> None:
        super().__init__(settings, learner.device)
        self.envs, self.learner, policy = envs, learner, learner.policy
        self.policies, self.learners, self.stage, self.pool = {ALONE: policy}, {ALONE: learner}, envs, envs.pool
        self.replay = _replay(envs, policy, settings)
        self.updates, self._is_ready = Updates(learner, self.replay), False
        self._observe = learner.captured(policy.observe, on_gpu=False)
        self._observed = {key: envs.task.transition_keys()[key] for key in policy.normalized_keys}
        # A policy that has been trained already, or has coloured noise, fills the buffer better than random actions.
        explores = settings.init or NOISE in policy.stored
        envs.start(self.policies, settings.rollout_steps, 0 if explores else settings.warmup_steps // ranks.size())

    def iterate(self) -> Report:
        updates, collector = self.updates.count, self.envs.pool.collector
        if (
            self.settings.rollout_steps == 1
            and self.steps >= self.settings.warmup_steps
            and isinstance(collector, Collector)
            and not collector.env.on_tensors
            and ranks.size() == 1
        ):
            episodes = self._step_by_step(collector)
        else:
            self.learner.anneal(self.remaining)
            with self.timing("collect"):
                batch, episodes = self.envs.next_batch(self.steps)
            self.is_whole = False
            with self.timing("replay"):
                self.replay.store(batch)
            self._show(batch[REWARD], batch[DONE])
            self._learn(math.prod(batch[DONE].shape), {key: batch[key] for key in self._observed})
        self.is_whole = False  # Until the losses are seen to be finite.
        report = Report(self.updates.metrics(self.steps) if self.updates.count > updates else {}, episodes)
        self.is_whole = True
        return report

    def _show(self, reward: np.ndarray, done: np.ndarray) -> None:
        if self.learner.watches:
            self.learner.watch(*(to_leaf(copied(x)).to(self.device) for x in (reward, done)))

    def _learn(self, steps: int, observations: Row) -> None:
        """Follow up on `steps` more steps, which are in replay."""
        settings, start = self.settings, time.perf_counter()
        self.steps += (steps := steps * ranks.size())
        if observations:
            self._observe(on_device(self.replay.for_statistics(observations), self.device))
        self.replay.anneal(self.steps / settings.steps)
        self.learner.advance(self.steps - steps, self.steps)
        self._is_ready = self._is_ready or bool(
            ranks.least(self.replay.is_ready)
        )  # Or the ranks would fall out of step.
        if self._is_ready:
            with torch.enable_grad():
                self.updates.take(
                    int((self.steps - settings.warmup_steps) * settings.updates_per_step) - self.updates.count
                )
        self.seconds["update"] += time.perf_counter() - start

    def _step_by_step(self, collector: Collector) -> list[Episode]:
        """Several rounds of one step each, learning inside the rollout loop.

        A round's bookkeeping would cost more than its update, so they share that. They stop where anything else is due.
        """
        settings, envs, learning = self.settings, self.envs.pool.size, self.seconds["update"]
        due = [settings.steps, self.steps + max(settings.steps // LOG_ROWS, 1)]
        due += [(self.steps // every + 1) * every for every in [settings.eval_every] if every]
        rounds = math.ceil((min(step for step in due if step > self.steps) - self.steps) / envs)
        rounds = min(rounds, math.ceil(_MOST_ROUNDS / max(envs * settings.updates_per_step, 1)))

        def learn_from(row: Row, following: Row) -> None:
            self.envs.check.one_step(row, following, self.steps + envs)
            self.learner.anneal(self.remaining)
            self.is_whole = False
            self.replay.store_step(row, following)
            self._show(following[self.envs.reward_key][:, None], following["done"][:, None])
            self._learn(envs, {key: row[at] for key, at in self._observed.items()})
            self.is_whole = True

        with self.timing("collect"):
            episodes = self.envs.account_for(collector.step_by_step(rounds, learn_from), self.steps)
        self.seconds["collect"] -= self.seconds["update"] - learning
        return episodes

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        if self.envs.evaluates_here:
            self.replay.flush()
        return self.envs.evaluate(self.policies, episodes, seed)

    def why_untrained(self) -> str:
        settings, count, delay = self.settings, self.updates.count, self.learner.actor_delay
        if count:
            return "" if count >= delay else f"its {count} gradient steps are fewer than actor_delay = {delay}"
        if self.steps <= settings.warmup_steps:
            return f"the run ended within its warm-up (warmup_steps = {settings.warmup_steps})"
        if not self.replay.buffer.storage.has_rows:
            return f"no env has taken n_steps = {settings.n_steps} steps"
        if not self.replay.is_ready:
            return f"no env has taken a whole sequence of {settings.window} steps"
        return f"the steps after the warm-up earn none at updates_per_step = {settings.updates_per_step:g}"

    def state_dict(self) -> State:
        counters = {"collector": self.envs.pool.collector.counters(), "updates": self.updates.count}
        return {**self.envs.state_dict(), **self.learner.state_dict(), **counters, **self.own_state()}

    def own_state(self) -> State:
        return {"pending": self.replay.pending()}

    def save_files(self, checkpoint: Path) -> None:
        self.replay.save(shard_in(checkpoint / REPLAY, ranks.rank()), checkpoint.parent / ROWS)

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        self.envs.load_state_dict(state, self.steps)
        self.envs.pool.collector.load_counters(state["collector"])
        self.learner.load_state_dict(state)
        self.updates.count = state["updates"]
        pendings = [own["pending"] for own in (state, *state.get("learners", ()))]
        shards = [shard_in(checkpoint / REPLAY, rank) for rank in range(len(pendings))]
        alike = len(shards) == ranks.size()
        if absent := [shard for shard in (shards[ranks.rank() :][:1] if alike else shards) if not shard.exists()]:
            where = "" if absent[0].name == REPLAY else f" for {absent[0].name}"
            warnings.warn(
                f"{checkpoint} has no replay buffer{where}, so training goes on with an empty one.", stacklevel=2
            )
        else:
            try:
                self.replay.load(shards[ranks.rank()]) if alike else deal(
                    self.replay, shards, pendings, self.envs.pool.size
                )
            except InputError as error:
                raise InputError(f"{error} To go on with an empty buffer, remove {checkpoint / REPLAY}.") from error
        if alike and pendings[ranks.rank()]:  # Their episodes are over, so they span as far as they can.
            self.replay.extend(pendings[ranks.rank()])
        storage, envs = self.replay.buffer.storage, self.envs.pool.size
        if storage.has_rows and storage.envs != envs:
            raise InputError(
                f"The replay buffer holds the steps of {storage.envs} envs, and the run now has {envs}. "
                "Keep num_envs as it was, with a number of workers that share as many."
            )
