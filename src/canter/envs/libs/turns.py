"""PettingZoo's turn-based envs, stepped as its parallel ones are."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pettingzoo import AECEnv

Infos = Mapping[Hashable, Mapping[str, object]]


class Outcome(NamedTuple):
    """What a parallel env's step returns."""

    observations: dict[Hashable, object]
    rewards: dict[Hashable, float]
    terminations: dict[Hashable, bool]
    truncations: dict[Hashable, bool]
    infos: dict[Hashable, Mapping[str, object]]


class Turns:
    """`agents` is the one whose turn it is. Each gets all that it has earned at its next turn, or when it ends."""

    def __init__(self, env: "AECEnv") -> None:
        self.env = env

    @property
    def agents(self) -> list[Hashable]:
        return [self.env.agent_selection] if self.env.agents else []

    def reset(self, **options: object) -> tuple[dict[Hashable, object], Infos]:
        self.env.reset(**options)
        outcome = self._until_a_turn()
        return outcome.observations, outcome.infos

    def step(self, actions: Mapping[Hashable, object]) -> Outcome:
        self.env.step(actions[self.env.agent_selection])
        return self._until_a_turn()

    def _until_a_turn(self) -> Outcome:
        env, outcome = self.env, Outcome({}, {}, {}, {}, {})
        while env.agents:
            agent = env.agent_selection
            outcome.observations[agent], outcome.rewards[agent], ended, cut, outcome.infos[agent] = env.last()
            outcome.terminations[agent], outcome.truncations[agent] = ended, cut
            if not (ended or cut):
                break
            env.step(None)  # How an agent that has ended leaves.
        for agent in env.agents:
            if agent not in outcome.observations:  # For a central critic.
                outcome.observations[agent], outcome.infos[agent] = env.observe(agent), env.infos.get(agent, {})
        return outcome
