"""What a run's critics make of an observation."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten, run
from canter.training.agents.decoders import ACTION, MASK, DiscreteAction
from canter.training.agents.networks import Q_VALUE, VALUES, q_critics, returns_of, state_critic, value_critic
from canter.training.agents.policy import Policy
from canter.training.agents.rewards import RewardScaler, reward_scaler
from canter.training.agents.weights import load_weights, named_weights
from canter.training.settings.base import AgentSettings

_PARTS = ("critic.", "critics.", "value.", "reward_scaler.")


class Critics:
    """Those among a checkpoint's `weights`, for its `policy`. They are built when they are first asked."""

    def __init__(self, policy: Policy, settings: AgentSettings, weights: Mapping[str, Tensor]) -> None:
        self._policy, self._settings = policy, settings
        self._weights = {name: x.to("cpu", copy=True) for name, x in weights.items() if name.startswith(_PARTS)}

    @cached_property
    def _networks(self) -> dict[str, nn.Module]:
        policy, settings, paths = self._policy, self._settings, [name.split(".") for name in self._weights]
        if getattr(settings, "central_critic", False):
            raise InputError("This run's critic sees a whole team, so one agent's observation has no value of its own.")
        networks: dict[str, nn.Module] = {}
        with torch.random.fork_rng(devices=[]):
            if any(path[0] == "critic" for path in paths):
                networks["critic"] = value_critic(policy, settings)
            if count := len({path[1] for path in paths if path[0] == "critics"}):
                networks["critics"] = nn.ModuleList(q_critics(policy, settings, count))
            if any(path[0] == "value" for path in paths):
                networks["value"] = state_critic(policy, settings)
            if any(path[0] == "reward_scaler" for path in paths):
                networks["reward_scaler"] = reward_scaler(settings)
        own = {name: x for name, x in named_weights(policy, networks).items() if name.startswith(_PARTS)}
        load_weights(own, self._weights)
        return {name: network.eval() for name, network in networks.items()}

    def _unscaled(self, values: Tensor) -> Tensor:
        """Back in the units of the rewards."""
        scaler = self._networks.get("reward_scaler") if getattr(self._settings, "normalize_rewards", False) else None
        return values / scaler.factor() if isinstance(scaler, RewardScaler) else values

    def value(self, values: Leaves) -> Tensor:
        """`values` are what the actor has read and written for one observation, acting deterministically."""
        if (network := self._networks.get("critic", self._networks.get("value"))) is not None:
            return self._unscaled(run(flatten(network), dict(values), BatchShape(()))["state_value"].reshape(()))
        if VALUES not in values and "critics" not in self._networks:
            raise InputError("This agent has learnt no values: its algorithm has no critic.")
        found = self.q_values(values)
        return found[values[ACTION]] if isinstance(self._policy.decoder, DiscreteAction) else found.amin()

    def q_values(self, values: Leaves) -> Tensor:
        """One for each discrete action, or each critic's for the continuous action among `values`."""
        if VALUES in values:
            found = values[VALUES]
        elif isinstance(critics := self._networks.get("critics"), nn.ModuleList) and ACTION in values:
            found = torch.stack([run(flatten(each), dict(values), BatchShape(()))[Q_VALUE] for each in critics])
            if isinstance(self._policy.decoder, DiscreteAction):
                found = found.amin(0)
            else:
                found = returns.means(found) if (returns := returns_of(self._settings)[0]) else found.squeeze(-1)
        else:
            raise InputError("This agent has learnt no Q-values. Try value(observation).")
        return self._unscaled(found.masked_fill(~values[MASK], -torch.inf) if MASK in values else found)
