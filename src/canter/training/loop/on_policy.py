"""The on-policy loop: collect a batch, hand each group's to its learner, and throw it away."""

from collections.abc import Mapping
from pathlib import Path

from canter.data.files import State
from canter.processes import ranks
from canter.training.algorithms.learner import has_stepped
from canter.training.algorithms.rollout_learner import RolloutLearner
from canter.training.loop.base import ALONE, Loop, Report, check_finite
from canter.training.loop.envs import Envs
from canter.training.loop.episodes import Episode, means
from canter.training.loop.groups import Groups
from canter.training.settings.on_policy import RolloutSettings


class OnPolicyLoop(Loop):
    settings: RolloutSettings
    learners: Mapping[str, RolloutLearner[RolloutSettings]]

    def __init__(
        self, envs: Envs | Groups, learners: Mapping[str, RolloutLearner[RolloutSettings]], settings: RolloutSettings
    ) -> None:
        super().__init__(settings, next(iter(learners.values())).device)
        self.envs, self.stage, self.learners, self.pool = envs, envs, learners, envs.pool
        self.policies = {name: learner.policy for name, learner in learners.items()}
        envs.start(self.policies, settings.rollout_steps)

    def iterate(self) -> Report:
        for learner in self.learners.values():  # First, so that a schedule's exception leaves a state to save.
            learner.anneal(self.remaining)
        with self.timing("collect"):
            experience = self.envs.collect(self.steps)
        self.is_whole = False
        self.steps += round(ranks.total(experience.steps))
        report = Report(experience.metrics)
        # Several learners must make the same updates, so a group that any has no steps of sits the round out.
        for name in [name for name in self.learners if ranks.least(int(name in experience.batches))]:
            batch = experience.batches[name]
            learner, episodes = self.learners[name], experience.episodes[name]
            with self.timing("update"):
                metrics = learner.update(batch)
            check_finite({key: x for key, x in metrics.items() if key.startswith(("loss", "grad_"))}, self.steps)
            if len(self.learners) > 1:
                metrics.update(means(episodes))
                metrics = {f"{name}/{metric}": value for metric, value in metrics.items()}
            report.metrics.update(metrics)
            report.episodes += episodes
        self.is_whole = True
        return report

    def why_untrained(self) -> str:
        if any(has_stepped(learner.optimizer) for learner in self.learners.values()):
            return ""
        return "no agent has completed a step to learn from"

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        return self.envs.evaluate(self.policies, episodes, seed)

    def state_dict(self) -> State:
        state = self.envs.state_dict()
        for name, learner in self.learners.items():
            (state if name == ALONE else state["groups"][name]).update(learner.state_dict())
        return state

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        self.envs.load_state_dict(state, self.steps)
        for name, learner in self.learners.items():
            learner.load_state_dict(state if name == ALONE else state["groups"][name], name)
