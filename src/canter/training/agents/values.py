"""What a run's critics make of an observation."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.errors import InputError
from canter.modules.program import BatchShape, flatten, run
from canter.training.agents.decoders import ACTION, MASK
from canter.training.agents.networks import q_critics, state_critic, value_critic
from canter.training.agents.policy import Policy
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
        own = {name: x for name, x in named_weights(policy, networks).items() if name.startswith(_PARTS)}
        load_weights(own, {name: x for name, x in self._weights.items() if not name.startswith("reward_scaler.")})
        return {name: network.eval() for name, network in networks.items()}

    def value(self, values: Leaves) -> Tensor:
        """`values` are what the actor has read and written for one observation, acting deterministically."""
        if "action_value" in values:
            return self.q_values(values).amax()
        if (network := self._networks.get("critic", self._networks.get("value"))) is None:
            if "critics" not in self._networks:
                raise InputError("This agent has learnt no values: its algorithm has no critic.")
            return self.q_values(values).amin()
        value = run(flatten(network), dict(values), BatchShape(()))["state_value"].reshape(())
        if getattr(self._settings, "normalize_rewards", False):  # Back in the units of the rewards.
            return value * (self._weights["reward_scaler.moments.var"] + 1e-8).sqrt()
        return value

    def q_values(self, values: Leaves) -> Tensor:
        """One for each discrete action, or each critic's for the action among `values`."""
        if "action_value" in values:
            found = values["action_value"]
            return found.masked_fill(~values[MASK], -torch.inf) if MASK in values else found
        if not isinstance(critics := self._networks.get("critics"), nn.ModuleList) or ACTION not in values:
            raise InputError("This agent has learnt no Q-values. Try value(observation).")
        return torch.cat([run(flatten(each), dict(values), BatchShape(()))["state_action_value"] for each in critics])
