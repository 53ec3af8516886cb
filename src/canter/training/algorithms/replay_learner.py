"""What the algorithms that learn from stored transitions share, whether an env is still adding to those or not."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.modules.program import BatchShape
from canter.objectives import SoftUpdate
from canter.objectives.off_policy import OffPolicyLoss
from canter.training.agents.decoders import ACTION
from canter.training.agents.encoder import FEATURES
from canter.training.agents.memory import HIDDEN, NEXT_STATE, STARTS, STATE, Memory
from canter.training.agents.policy import Policy
from canter.training.agents.task import REWARD, STEPS
from canter.training.algorithms.learner import StepLearner, Terms
from canter.training.settings.off_policy import OffPolicySettings, ReplaySettings
from canter.training.sources.replay import Replay

S = TypeVar("S", bound=ReplaySettings, covariant=True)


class ReplayLearner(StepLearner[S]):
    """Subclasses call `train_with` as they are built, and `descend` in their update."""

    takes_memory = True

    def train_with(self, loss: OffPolicyLoss) -> None:
        """Set `loss`, with one `optimizer` for all its networks, and `targets`, whose `step` moves their targets."""
        settings = self.settings
        self.loss = loss.set_keys(action=ACTION).make_value_estimator(gamma=settings.gamma).to(self.device)
        self.optimizer = self.adam(
            [*loss.parameters(), *self.policy.memory.parameters()], settings.lr, settings.max_grad_norm
        )
        if loss.target_pairs():
            self.targets = SoftUpdate(loss, tau=settings.tau)
        self._descend = self.descent(partial(_without, self.compiled(partial(_terms, self.policy, loss, settings))))

    def descend(self, batch: Leaves, with_actor: bool, unused: str = "") -> Terms:
        """A step down the sum of the loss's terms, but for an `unused` one. Returns them as they were before it."""
        return self._descend(batch, with_actor, unused)

    def parts(self) -> dict[str, nn.Module | Tensor]:
        return {"critics": self.loss.qvalue_network, "target_critics": self.loss.target_qvalue_network}

    def follow_policy(self) -> None:
        if self.loss.target_pairs():
            self.targets.init_()

    def study(self, dataset: Leaves) -> Replay:
        self.policy.observe({key: dataset[key].to(self.device) for key in self.policy.task.observation_keys})
        return Replay.holding(self.policy.task, dataset, self.settings.batch_size, self.device)


def _without(terms_of: Callable[..., Terms], batch: Leaves, with_actor: bool, unused: str) -> Terms:
    return {name: term for name, term in terms_of(batch, with_actor).items() if name != unused}


def _terms(policy: Policy, loss: OffPolicyLoss, settings: ReplaySettings, batch: Leaves, with_actor: bool) -> Terms:
    """With the size of each sample's TD error. Replay holds raw observations, since the normaliser keeps changing."""
    if policy.recurrent is not None and isinstance(settings, OffPolicySettings):
        values = _remembered(policy, policy.recurrent, settings, batch)
    else:
        values = {**batch, **policy.inputs(batch), **policy.next_inputs(batch), **policy.draws(batch)}
    terms = loss.terms(
        values, BatchShape(values[REWARD].shape[:-1]), False, **{} if with_actor else {"with_actor": False}
    )
    return {**terms, "td_error": values["td_error"].sqrt() if loss.squares_td_error else values["td_error"]}


def _remembered(policy: Policy, memory: Memory, settings: OffPolicySettings, windows: Leaves) -> Leaves:
    """The steps to learn from, flat, with what the memory now makes of them and of the observations that followed."""
    skipped, length = settings.burn_in, settings.sequence_length
    draws, encoded = policy.draws(windows), policy.encoded(windows)
    actions = policy.decoder.embed(*draws.values())
    found = memory.replay(encoded[FEATURES], windows[STATE][:, 0], actions, windows[STARTS], skipped)
    values = {key: x[:, skipped : skipped + length] for key, x in {**windows, **encoded, **draws}.items()}
    # From the last step spanned, and so from before any reset: a time-out bootstraps from its own episode.
    after = memory.joined(found[HIDDEN], actions[:, skipped:])
    if STEPS in values:
        last = torch.arange(length, device=after.device) + values[STEPS] - 1
        after = after.gather(1, last.unsqueeze(-1).expand(-1, -1, memory.size))
    with torch.no_grad():
        following = policy.next_inputs({**values, NEXT_STATE: after[:, :length]})
    values |= {**{key: x[:, :length] for key, x in found.items()}, **following}
    return {key: x.flatten(0, 1) for key, x in values.items()}
