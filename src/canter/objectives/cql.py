"""Conservative Q-learning (Kumar et al., 2020)."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Leaves
from canter.modules.actors import Spec, bounds_of
from canter.modules.program import BatchShape, device_of
from canter.objectives.critics import Encoded, Networks
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import next_step
from canter.objectives.soft import SoftLoss, soft_value


def conservative_gap(sampled: Tensor, log_density: Tensor, stored: Tensor, temperature: float) -> Tensor:
    """T log sum_j exp((Q(s, a_j) - log q(a_j)) / T) - Q(s, a): how far other actions are valued above the stored one.

    `sampled` is [critics, draws, *batch], `log_density` [draws, *batch] and `stored` [critics, *batch].
    """
    return ((sampled - log_density) / temperature).logsumexp(1) * temperature - stored


def lagrange_losses(excess: Tensor, log_weight: Tensor) -> tuple[Tensor, Tensor]:
    """w x for the critics and -w x / 2 for w = min(exp(log_weight), 1e6), where x is their two gaps' `excess`."""
    weight = log_weight.exp().clamp_max(1e6)
    return excess * weight.detach(), excess.detach() * weight / -2


class CQLLoss(SoftLoss):
    """SAC's outputs, and "loss_cql": `min_q_weight` times the two critics' conservative gaps. They are estimated from
    `num_random` actions each of the policy at s, the policy at s', and a uniform draw within the spec, or [-1, 1],
    and softened by `temperature`. The target leaves out the entropy with `deterministic_backup`, and with
    `max_q_backup` takes the best of `num_random` next actions.

    "loss_actor_bc" clones the data's behaviour, and is for use in place of "loss_actor" early on. `with_lagrange`
    takes `lagrange_thresh` off each gap, and scales them by a weight that "loss_alpha_prime" moves until they are 0.
    """

    low: Tensor
    high: Tensor
    q_loss, cql_loss = term("_critic_part", "loss_qvalue"), term("_critic_part", "loss_cql")
    actor_loss, actor_bc_loss = term("terms", "loss_actor"), term("terms", "loss_actor_bc")
    _uncalled = "alpha_loss", "alpha_prime_loss", "_get_policy_actions", "_get_value_v"

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
    ) -> None:
        if not (temperature > 0 and num_random >= 1):
            raise ValueError(f"temperature and num_random must be positive, not {temperature} and {num_random}.")
        super().__init__(actor_network, qvalue_network, 2, (False, delay_qvalue), loss_function, False, reduction)
        self._regularise(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.temperature, self.min_q_weight, self.num_random = temperature, min_q_weight, num_random
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.with_lagrange, self.lagrange_thresh = with_lagrange, lagrange_thresh
        self._fixed += ("with_lagrange",)
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=device_of(self)))
        limits = () if self.action_spec is None else bounds_of(self.action_spec)
        if not (limits and all(limit.isfinite().all() for limit in limits)):
            limits = torch.tensor(-1.0), torch.tensor(1.0)
        for name, limit in zip(("low", "high"), limits, strict=True):
            self.register_buffer(name, limit.to(device_of(self), torch.get_default_dtype()), persistent=False)

    def _next_value(self, state: Encoded, policy: Distribution, alpha: Tensor, values: Leaves) -> Tensor:
        if self.max_q_backup:
            actions, _ = self._draw(policy, (self.num_random,))
            return self._scalar(self._target.values_of_many(state, actions).amax(1), values).amin(0)
        action, log_prob = self._draw(policy)
        q_value = self._scalar(self._target.values(state, action), values).amin(0)
        return q_value if self.deterministic_backup else soft_value(q_value, log_prob, alpha)

    def _candidates(self, policies: list[Distribution], shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Actions that are not in the data, and the log-densities that they were drawn with."""
        actions, log_probs = map(list, zip(*[self._draw(one, (self.num_random,)) for one in policies], strict=True))
        log_probs = [per_sample(log_prob, (self.num_random, *shape), "The log-probability") for log_prob in log_probs]
        uniform = torch.empty_like(actions[0]).uniform_(-1, 1)
        actions.append((self.high + self.low + (self.high - self.low) * uniform) / 2)
        log_widths = (self.high - self.low).log().expand(actions[0].shape[1:])
        log_probs.append(-log_widths.reshape(*shape, -1).sum(-1).expand_as(log_probs[0]))
        return torch.cat(actions), torch.cat(log_probs)

    def terms(self, values: Leaves, batch: BatchShape, diagnose: bool = True, with_actor: bool = True) -> Terms:
        alpha, state, stored = self._alpha(), self._online.encode(values, batch), self._stored_action(values)
        policy = self._distribution(self._online, state)
        with torch.no_grad():
            next_state = self._target.encode(*next_step(values, batch))
            next_policy = self._distribution(self._target, next_state)
            target = self._td_target(self._next_value(next_state, next_policy, alpha, values), values, batch)
            actions, log_density = self._candidates([policy, next_policy], target.shape)
            # The observation after a terminated step may be NaN. Its draws then count for nothing.
            actions, log_density = actions.nan_to_num(), log_density.nan_to_num(torch.inf)
        q_values, sampled = self._online.values(state, stored), self._online.values_of_many(state, actions)
        gaps = conservative_gap(sampled, log_density, q_values, self.temperature).sum(0) * self.min_q_weight
        terms = {"loss_qvalue": self._reduce(self._td_losses(q_values, target, values).sum(0), values)}
        if self.with_lagrange:
            excess = self._reduce(gaps - 2 * self.lagrange_thresh, values)
            terms["loss_cql"], terms["loss_alpha_prime"] = lagrange_losses(excess, self.log_alpha_prime)
        else:
            terms["loss_cql"] = self._reduce(gaps, values)
        if with_actor:
            action, log_prob = self._draw(policy)
            policy_q = self._online.values(state, action, frozen=True).min(0).values
            terms["loss_actor"] = -self._reduce(soft_value(policy_q, log_prob, alpha), values)
            terms["loss_actor_bc"] = -self._reduce(soft_value(policy.log_prob(stored), log_prob, alpha), values)
            terms.update(self._alpha_terms(self.log_alpha, action, log_prob, values))
        return terms
