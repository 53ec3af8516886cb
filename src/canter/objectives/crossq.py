"""CrossQ (Bhatt et al., 2024)."""

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.modules.actors import Spec
from canter.objectives.critics import Networks
from canter.objectives.sac import SACLoss


class CrossQLoss(SACLoss):
    """SAC without target networks. The critics, which need batch norm, take (s, a) and (s', a') as one batch."""

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            alpha_init=alpha_init,
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            action_spec=action_spec,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            separate_losses=separate_losses,
            reduction=reduction,
            delay_qvalue=False,
            joint_batch=True,
        )

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """ "loss_alpha", from each sample's `log_prob`."""
        return self._reduce(super().alpha_loss(log_prob), {})
