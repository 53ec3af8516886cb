"""What the algorithms that learn from stored transitions share, whether an env is still adding to those or not."""

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives import SoftUpdate
from canter.objectives.off_policy import OffPolicyLoss
from canter.training.agents.decoders import ACTION
from canter.training.agents.policy import Policy
from canter.training.agents.task import REWARD
from canter.training.algorithms.learner import StepLearner, Terms, losses_in
from canter.training.settings.off_policy import ReplaySettings
from canter.training.sources.replay import Replay

S = TypeVar("S", bound=ReplaySettings, covariant=True)


class ReplayLearner(StepLearner[S]):
    """Subclasses call `train_with` as they are built, and `descend` in their update."""

    def train_with(self, loss: OffPolicyLoss) -> None:
        """Set `loss`, with one `optimizer` for all its networks, and `targets`, whose `step` moves their targets."""
        settings = self.settings
        self.loss = loss.set_keys(action=ACTION).make_value_estimator(gamma=settings.gamma).to(self.device)
        self.optimizer = self.adam(loss.parameters(), settings.lr, settings.max_grad_norm)
        if loss.target_pairs():
            self.targets = SoftUpdate(loss, tau=settings.tau)
        self._terms = self.compiled(partial(_terms, self.policy, loss))

    def descend(self, batch: Leaves, with_actor: bool, unused: str = "") -> Terms:
        """A step down the sum of the loss's terms, but for an `unused` one. Returns them as they were before it."""
        terms = {name: term for name, term in self._terms(batch, with_actor).items() if name != unused}
        return {**terms, "grad_norm": torch.as_tensor(self.optimizer.minimize(*losses_in(terms)))}

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {"critics": self.loss.qvalue_network, "target_critics": self.loss.target_qvalue_network}

    def follow_policy(self) -> None:
        if self.loss.target_pairs():
            self.targets.init_()

    def study(self, dataset: Leaves) -> Replay:
        self.policy.observe({key: dataset[key].to(self.device) for key in self.policy.task.observation_keys})
        return Replay.holding(self.policy.task, dataset, self.settings.batch_size, self.device)


def _terms(policy: Policy, loss: OffPolicyLoss, batch: Leaves, with_actor: bool) -> Terms:
    """With the size of each sample's TD error. Replay holds raw observations, since the normaliser keeps changing."""
    values = {**batch, **policy.inputs(batch), **policy.next_inputs(batch), **policy.draws(batch)}
    terms = loss.terms(
        values, BatchShape(batch[REWARD].shape[:-1]), False, **{} if with_actor else {"with_actor": False}
    )
    return {**terms, "td_error": values["td_error"].sqrt() if loss.squares_td_error else values["td_error"]}
