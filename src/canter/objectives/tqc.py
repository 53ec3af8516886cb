"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from tensordict.nn import TensorDictModuleBase

from canter.modules.actors import Spec
from canter.objectives.critics import Networks
from canter.objectives.returns import Quantiles
from canter.objectives.sac import SACLoss


class TQCLoss(SACLoss):
    """SAC whose critics give quantiles, [*batch, quantiles]. The target pools those of all the target critics, less the
    highest `top_quantiles_to_drop_per_net` for each. The actor maximises the mean of all quantiles.
    """

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Networks,
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            num_qvalue_nets=num_qvalue_nets,
            alpha_init=alpha_init,
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            action_spec=action_spec,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            separate_losses=separate_losses,
            reduction=reduction,
            delay_qvalue=delay_qvalue,
            returns=Quantiles(top_quantiles_to_drop_per_net),
        )
        self.top_quantiles_to_drop_per_net = top_quantiles_to_drop_per_net
        self._fixed += "top_quantiles_to_drop_per_net", "loss_function"
