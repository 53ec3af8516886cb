"""What SAC, REDQ and CQL share: a stochastic actor, and the weight of its entropy."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.data.keys import Leaves, leaves_of
from canter.modules.actors import Spec, action_leaf
from canter.modules.distributions import draw_and_score
from canter.modules.program import device_of
from canter.objectives.keyed import per_sample
from canter.objectives.loss import Terms, term
from canter.objectives.off_policy import ActorCriticLoss
from canter.objectives.scoring import actor_steps


def soft_value(q_value: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """V(s) = Q(s, a) - alpha log pi(a | s), for a drawn from pi. `alpha` is a scalar, and the rest are [*batch]."""
    return torch.addcmul(q_value, per_sample(log_prob, q_value.shape, "The log-probability"), alpha, value=-1)


class SoftLoss(ActorCriticLoss):
    """ "loss_alpha" moves `log_alpha` until the policy's entropy is `target_entropy`. Alpha starts at `alpha_init`,
    and stays there with `fixed_alpha`, and else between `min_alpha` and `max_alpha`. `action_spec` defaults to the
    actor's. "auto" is minus the size of one action, as the distribution draws it, however many envs or agents act.
    """

    log_alpha: Tensor
    _entropy_goal: float | None = None

    def _regularise(
        self,
        alpha_init: float,
        min_alpha: float | None,
        max_alpha: float | None,
        fixed_alpha: bool,
        target_entropy: float | str,
        action_spec: Spec | None,
    ) -> None:
        actor_steps(self.actor_network)
        if not (alpha_init > 0 and 0 <= (min_alpha or 0) <= (math.inf if max_alpha is None else max_alpha) > 0):
            raise ValueError(
                f"Need alpha_init > 0 and 0 <= min_alpha <= max_alpha, not {alpha_init}, {min_alpha} and {max_alpha}."
            )
        self.target_entropy = target_entropy
        self._log_limits = [math.log(limit) if limit else None for limit in (min_alpha, max_alpha)]
        spec = getattr(self.actor_network, "spec", None) if action_spec is None else action_spec
        self.action_spec, self.fixed_alpha = action_leaf(spec, self.tensor_keys.action), fixed_alpha
        log_alpha = torch.tensor(math.log(alpha_init), device=device_of(self))
        if fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self._fixed += "alpha", "alpha_init", "min_alpha", "max_alpha", "fixed_alpha", "action_spec"

    @property
    def target_entropy(self) -> float | None:
        """For "auto", the value for actions that fill the spec's last dimension, or None without a spec."""
        return self._automatic_entropy() if self._entropy_goal is None else self._entropy_goal

    @target_entropy.setter
    def target_entropy(self, goal: float | str) -> None:
        if isinstance(goal, str) and goal != "auto":
            raise ValueError(f"target_entropy must be a number or 'auto', not {goal!r}.")
        self._entropy_goal = None if isinstance(goal, str) else float(goal)

    def _automatic_entropy(self) -> float | None:
        return None if self.action_spec is None else -float(math.prod(self.action_spec.shape[-1:]))

    def _alpha(self) -> Tensor:
        with torch.no_grad():
            # In place, so that it leaves a limit as soon as its gradient turns.
            if self._log_limits != [None, None]:
                self.log_alpha.clamp_(*self._log_limits)
            return self.log_alpha.exp()

    def _draw(self, distribution: Distribution, draws: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        if not distribution.has_rsample:
            raise TypeError(f"{type(self).__name__} needs continuous actions, not a {type(distribution).__name__}.")
        return draw_and_score(distribution, draws)

    def _alpha_terms(self, weight: Tensor, action: Tensor, log_prob: Tensor, values: Leaves) -> Terms:
        """`weight` is what carries the gradient: log alpha, or alpha."""
        goal = -math.prod(action.shape[log_prob.ndim :]) if self._entropy_goal is None else self._entropy_goal
        return self._entropy_terms(weight, -log_prob.detach(), goal, values)

    def _entropy_terms(self, weight: Tensor, entropy: Tensor, goal: float | Tensor, values: Leaves) -> Terms:
        return {
            "loss_alpha": weight * self._reduce(entropy - goal, values),
            "alpha": self.log_alpha.detach().exp(),
            "entropy": self._average(entropy, values),
        }


class TermwiseSoftLoss(SoftLoss):
    """ "loss_alpha" follows from the "log_prob" that `actor_loss` finds."""

    qvalue_loss, actor_loss = term("_critic_part", "loss_qvalue"), term("_actor_part", "loss_actor")
    _uncalled = "_alpha_loss", "_compute_target", "_compute_target_v2", "compute_target"

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Each sample's "loss_alpha", from its `log_prob`."""
        if (goal := self.target_entropy) is None:
            raise ValueError("alpha_loss needs the size of an action. Give the loss its spec, or a target_entropy.")
        return -self.log_alpha * (log_prob.detach() + goal)

    vars(alpha_loss)["output"] = "loss_alpha"

    def _by_methods(self, tensordict: TensorDictBase) -> Terms:
        """Each network runs once, which batch norm needs."""
        critic = next((name for name in self._overridden if name.startswith("qvalue")), "qvalue_loss")
        terms = self._from_method(critic, tensordict) | self._from_method("actor_loss", tensordict)
        if (log_prob := terms.pop("log_prob", None)) is None:
            raise KeyError('actor_loss must return a dict with "log_prob" beside its loss.')
        if "alpha_loss" in self._overridden or self.target_entropy is not None:
            loss = self._reduced(self.alpha_loss(log_prob), tensordict)
        else:
            loss = self._run(tensordict, "_actor_part")["loss_alpha"]
        entropy = -self._average(log_prob, leaves_of(tensordict))
        return terms | {"loss_alpha": loss, "alpha": self.log_alpha.detach().exp(), "entropy": entropy}
