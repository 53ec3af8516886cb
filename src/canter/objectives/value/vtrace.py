"""V-trace (Espeholt et al., 2018)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives.keyed import aligned, per_sample
from canter.objectives.scoring import actor_steps, choices, total
from canter.objectives.value.functional import Rate, td_lambda_return_estimate
from canter.objectives.value.gae import GAE


def vtrace(
    rho: Tensor, c: Tensor, gamma: Rate, value: Tensor, next_value: Tensor, *outcome: Tensor, time_dim: int
) -> tuple[Tensor, Tensor]:
    """The advantage rho (r + gamma v[t + 1] - V), and the target v = V + rho delta + gamma c (v[t + 1] - V')."""
    reward, done, terminated = outcome
    delta = rho * (reward + gamma * torch.where(terminated.bool(), 0, next_value) - value)
    excess = td_lambda_return_estimate(gamma, c, torch.zeros_like(delta), delta, done, terminated, time_dim=time_dim)
    ahead = torch.where(done.bool() | terminated.bool(), 0, excess.roll(-1, time_dim))
    ahead.select(time_dim, -1).zero_()
    return delta + rho * gamma * ahead, value + excess


class VTrace(GAE):
    """`GAE`'s entries for a batch that an older policy collected, with its "action_log_prob".

    The ratio of the chances of `actor_network` to those is cut at `rho_thresh` in each step's error, and at `c_thresh`
    in the trace. `average_adv` standardises the advantage. `gamma`, `value_network` and `options` are as for `GAE`.
    """

    default_keys = {**GAE.default_keys, "sample_log_prob": None}

    def __init__(
        self,
        *,
        gamma: Rate,
        actor_network: TensorDictModuleBase,
        value_network: TensorDictModuleBase | None,
        rho_thresh: float = 1.0,
        c_thresh: float = 1.0,
        average_adv: bool = False,
        **options: Any,
    ) -> None:
        actor_steps(actor_network)
        super().__init__(gamma=gamma, lmbda=1.0, value_network=value_network, average_gae=average_adv, **options)
        self.actor_network, self.rho_thresh, self.c_thresh = actor_network, rho_thresh, c_thresh
        self._fixed += "lmbda", "average_adv"

    def _estimator(self, values: Leaves, batch: BatchShape) -> Callable[..., tuple[Tensor, Tensor]]:
        with torch.no_grad():
            found = choices(actor_steps(self.actor_network), dict(values), batch)
            log_prob = total([choice.distribution.log_prob(self._fetch(values, choice.action)) for choice in found])
            keys = [key] if (key := self.tensor_keys.sample_log_prob) else [choice.log_prob for choice in found]
            stored = total([per_sample(self._fetch(values, key), log_prob.shape, key) for key in keys])
            ratio = aligned((log_prob - stored).exp(), self._outcome(values)[0])
        return partial(vtrace, ratio.clamp_max(self.rho_thresh), ratio.clamp_max(self.c_thresh))
