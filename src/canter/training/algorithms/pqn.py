"""Parallelised Q-learning (Gallici et al., 2025): many envs and layer norm in place of replay and a target network."""

from collections.abc import Iterator

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from canter.data.keys import Leaves
from canter.objectives.dqn import QRegressionLoss, greedy_value
from canter.processes import ranks
from canter.training.agents.decoders import MASK
from canter.training.agents.networks import VALUES, greedy_policy
from canter.training.agents.task import DONE
from canter.training.algorithms.rollout_learner import RolloutLearner, shuffled
from canter.training.settings.on_policy import PQNSettings


class _Best(nn.Module):
    def forward(self, q_values: Tensor, mask: Tensor | None = None) -> Tensor:
        return greedy_value(q_values, q_values, mask).unsqueeze(-1)


class PQN(RolloutLearner[PQNSettings]):
    make_policy = staticmethod(greedy_policy)

    def make_critic(self, team_width: int) -> TensorDictModuleBase:
        """With max Q as the value, the lambda return is that of Peng's Q(lambda)."""
        reads = [VALUES, MASK] if self.policy.task.masks else [VALUES]
        return TensorDictSequential(self.policy.actor[0], TensorDictModule(_Best(), reads, ["state_value"]))

    def make_loss(self) -> QRegressionLoss:
        return QRegressionLoss(self.policy.actor)

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        return shuffled(samples, self.settings.batch_size, self.settings.epochs)

    def update(self, batch: Leaves) -> dict[str, float]:
        assert self.policy.exploration is not None
        self.policy.exploration.step(batch[DONE].numel() * ranks.size())
        return super().update(batch)

    def parts(self) -> dict[str, nn.Module]:
        return {"reward_scaler": self.reward_scaler}
