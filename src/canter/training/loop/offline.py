"""The offline loop: updates on a dataset. Its steps are gradient steps, and the env only evaluates."""

from pathlib import Path

from canter.data.files import State
from canter.data.keys import Leaves
from canter.errors import InputError
from canter.training.algorithms.learner import StepLearner
from canter.training.loop.base import ALONE, Loop, Report, Stage, check_finite
from canter.training.loop.episodes import Episode
from canter.training.loop.updates import Updates
from canter.training.settings.base import AgentSettings, DatasetSettings
from canter.training.sources.datasets import fingerprint


class OfflineLoop(Loop):
    settings: DatasetSettings
    stage: Stage

    def __init__(
        self, stage: Stage, learner: StepLearner[AgentSettings], dataset: Leaves, settings: DatasetSettings
    ) -> None:
        super().__init__(settings, learner.device)
        self.stage, self.learner, self._fingerprint = stage, learner, fingerprint(dataset)
        self.policies, self.learners = {ALONE: learner.policy}, {ALONE: learner}
        self.updates = Updates(learner, learner.study(dataset))

    def iterate(self) -> Report:
        count = min(self.learner.round_size, self.settings.steps - self.steps)
        self.learner.anneal(self.remaining)
        self.is_whole = False
        with self.timing("update"):
            self.updates.take(count)
            self.steps += count
            metrics = self.updates.metrics(self.steps)
            check_finite(reviewed := self.learner.review(), self.steps)
        self.is_whole = True
        return Report(metrics | reviewed)

    def evaluate(self, episodes: int, seed: int) -> list[Episode]:
        return self.stage.evaluate(self.policies, episodes, seed)

    def state_dict(self) -> State:
        own = {"dataset": self._fingerprint, "updates": self.updates.count}
        return self.stage.state_dict() | self.learner.state_dict() | own

    def load_state_dict(self, state: State, checkpoint: Path) -> None:
        if state["dataset"] != self._fingerprint:
            raise InputError(f"The dataset {self.settings.dataset} has changed since this run began.")
        self.stage.load_state_dict(state, self.steps)
        self.learner.load_state_dict(state)
        self.updates.count = self.steps
