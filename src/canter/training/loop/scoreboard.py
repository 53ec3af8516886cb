"""How a run is doing: its latest episodes, and its best evaluation."""

import math
import warnings
from collections import deque

from canter.data.files import State
from canter.envs.libs.infos import SUCCESS
from canter.training.loop.episodes import LENGTH, RETURN, Episode, means, metric_of
from canter.training.settings.base import AgentSettings, Settings


class Scoreboard:
    """`best` has the step and the return of the best evaluation, and under "others" any other score that chose it."""

    def __init__(self, settings: Settings) -> None:
        self.episodes, self.has_success = 0, False
        self.best: State | None = None
        self._recent, self._unlogged = deque[Episode](maxlen=100), list[Episode]()
        self._means: dict[str, float] = {}
        self._unchecked = settings.info_keys if isinstance(settings, AgentSettings) else ()
        name, self._sign = settings.best_by if isinstance(settings, AgentSettings) else (RETURN, 1)
        self._metric = metric_of(name) if name in self._unchecked else name

    def state_dict(self) -> State:
        recent = [episode[RETURN] for episode in self._recent]
        return {"episodes": self.episodes, "recent_returns": recent, "has_success": self.has_success, "best": self.best}

    def load_state_dict(self, state: State) -> None:
        self.episodes, self.has_success, self.best = state["episodes"], state.get("has_success", False), state["best"]
        self._recent.extend({RETURN: value} for value in state["recent_returns"])

    def count(self, episodes: list[Episode]) -> None:
        """Take in episodes of training."""
        if episodes:
            self._notice(episodes)
            self.episodes, self._means = self.episodes + len(episodes), {}
            self._recent.extend(episodes)
            self._unlogged += episodes

    def recent(self) -> dict[str, float]:
        """Means over the latest episodes."""
        if not self._means and self._recent:
            # Of those from before a resumed run only the returns are known, so they have not failed.
            self._means = means([episode for episode in self._recent if LENGTH in episode], self.has_success)
            self._means |= means([{RETURN: episode[RETURN]} for episode in self._recent])
        return dict(self._means)

    def to_log(self) -> dict[str, float]:
        """Means over the episodes since this was last asked."""
        found, self._unlogged = means(self._unlogged, self.has_success), []
        return found

    def judge(self, episodes: list[Episode], step: int) -> dict[str, float]:
        """Take in the evaluation at that `step`. Returns its metrics."""
        if not episodes:
            return {}
        self._notice(episodes)
        found = means(episodes, self.has_success)
        this: State = {"step": step, "return": found[RETURN]}
        if not math.isfinite(found.get(self._metric, math.nan)):
            told = f"best_metric is {self._metric}, which no evaluated episode has, so the return decides."
            warnings.warn(told, stacklevel=2)
        elif self._metric != RETURN:
            this["others"] = {self._metric: found[self._metric]}
        if self.best is None or self._rank(this) >= self._rank(self.best):
            self.best = this
        return {f"eval_{name}": value for name, value in found.items()}

    def summary(self) -> State:
        if self.best is None:
            return {}
        scores = {RETURN: self.best["return"], **self.best.get("others", {})}
        return {"best_step": self.best["step"], **{f"best_{name}_mean": value for name, value in scores.items()}}

    def _rank(self, evaluation: State) -> tuple[float, float]:
        """A tie goes to the higher return, and then to the policy that has trained for longer."""
        score = {RETURN: evaluation["return"], **evaluation.get("others", {})}.get(self._metric)
        return -math.inf if score is None else self._sign * score, evaluation["return"]

    def _notice(self, episodes: list[Episode]) -> None:
        self.has_success = self.has_success or any(SUCCESS in episode for episode in episodes)
        names, self._unchecked = self._unchecked, ()
        for name in names:
            if not any(metric_of(name) in episode for episode in episodes):
                told = f"{name!r} is among the info_keys, but no episode has ended with it so far."
                warnings.warn(told, stacklevel=2)
