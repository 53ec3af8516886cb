"""QMIX (Rashid et al., 2018) and value decomposition (Sunehag et al., 2018)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves, beside
from canter.modules.actors import Spec
from canter.modules.program import BatchShape, Step, flatten, run
from canter.modules.q_value import QValueModule, action_space_of, allowed
from canter.objectives.dqn import valuing_steps
from canter.objectives.loss import Terms
from canter.objectives.off_policy import OffPolicyLoss, action_index, check_network, next_step


class QMixerLoss(OffPolicyLoss):
    """Outputs "loss": DQN's for a team, whose value `mixer_network` makes of each agent's for its action.

    `local_value_network` gives the agents' action values, and `action_space` defaults to that of its `QValueModule`.
    The reward and the flags are the team's. With `delay_value`, both networks have targets.
    """

    default_keys = {
        **OffPolicyLoss.default_keys,
        "action": ("agents", "action"),
        "action_value": ("agents", "action_value"),
        "local_value": ("agents", "chosen_action_value"),
        "global_value": "chosen_action_value",
    }

    def __init__(
        self,
        local_value_network: TensorDictModuleBase,
        mixer_network: TensorDictModuleBase,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: str | Spec | None = None,
        reduction: str | None = None,
    ) -> None:
        super().__init__(loss_function, reduction)
        for name, network in (("local_value_network", local_value_network), ("mixer_network", mixer_network)):
            check_network(name, network)
            setattr(self, name, network)
        greedy = next((part for part in local_value_network.modules() if isinstance(part, QValueModule)), None)
        if (space := greedy.action_space if action_space is None and greedy is not None else action_space) is None:
            raise ValueError("QMixerLoss needs action_space, unless the network has a QValueModule.")
        self.action_space, self._mask_key = action_space_of(space), getattr(greedy, "action_mask_key", None)
        self._delay(local_value_network=delay_value, mixer_network=delay_value)
        self._fixed += ("action_space",)
        self._follow()

    def _wire(self) -> None:
        self._online, self._target = (
            (valuing_steps(find("local_value_network")), flatten(find("mixer_network")))
            for find in (self.get_submodule, self._target_of)
        )

    def _action_values(self, steps: list[Step], values: Leaves, batch: BatchShape) -> tuple[Leaves, Tensor]:
        key = self.tensor_keys.action_value
        outputs = run(steps, {name: value for name, value in values.items() if name != key}, batch)
        return outputs, self._fetch(outputs, key)

    def _mixed(self, steps: list[Step], outputs: Leaves, local: Tensor, batch: BatchShape) -> Tensor:
        keys = self.tensor_keys
        given = {name: value for name, value in outputs.items() if name != keys.global_value}
        return self._fetch(run(steps, given | {keys.local_value: local}, batch), keys.global_value).squeeze(-1)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True) -> Terms:
        keys = self.tensor_keys
        with torch.no_grad():
            next_values, next_batch = next_step(values, batch)
            outputs, following = self._action_values(self._target[0], next_values, next_batch)
            mask = next_values.get(self._mask_key or beside(keys.action, "action_mask"))
            best = allowed(following, mask).amax(-1, keepdim=True)
            target = self._td_target(self._mixed(self._target[1], outputs, best, next_batch), values, batch)
        outputs, action_values = self._action_values(self._online[0], values, batch)
        index = action_index(self._fetch(values, keys.action), self.action_space, action_values.shape, keys.action)
        team = self._mixed(self._online[1], outputs, action_values.gather(-1, index), batch)
        losses = self._td_losses(team.unsqueeze(0), target, values).squeeze(0)
        values[keys.priority] = values[keys.priority].unsqueeze(-1)
        return {"loss": self._reduce(losses, values)}
