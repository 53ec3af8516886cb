"""The on-policy loop, and its three recipes: PPO, A2C and REINFORCE."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from canter.data.keys import Leaves, inside
from canter.kernels.scan import reverse_scan
from canter.modules.moments import RunningMoments
from canter.modules.program import BatchShape, Draw, flatten, inputs_of
from canter.objectives import GAE, A2CLoss, ClipPPOLoss, LossModule, ReinforceLoss
from canter.training.encoder import FEATURES
from canter.training.env_trainer import EnvTrainer
from canter.training.networks import Policy, critic_for, stochastic_policy
from canter.training.task import Task
from canter.training.trainer import Report
from canter.training.weights import (
    Weights,
    joined,
    learner_state,
    load_learner,
    module_weights,
    network_weights,
    policy_weights,
)


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return, so that values stay near 1."""

    carried: Tensor

    def __init__(self, gamma: float, envs: int = 1) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, RunningMoments()
        self.register_buffer("carried", torch.zeros(envs), persistent=False)

    def forward(self, reward: Tensor, done: Tensor) -> Tensor:
        """Inputs are [envs, time, 1]."""
        decay, returns = self.gamma * ~done[..., 0], reward[..., 0].float().clone()
        returns[:, 0] += self.carried
        returns = reverse_scan(decay.roll(1, -1).flip(-1), returns.flip(-1))  # Latest step first.
        self.carried.copy_(returns[:, 0] * decay[:, -1])
        self.moments.update(returns)
        return (reward * (self.moments.var + 1e-8).rsqrt().float()).clamp(-10, 10)


class OnPolicyTrainer(EnvTrainer):
    """Collect a batch, estimate its advantages, learn from it, and throw it away."""

    def __init__(self, source: Any, settings: Any, gae_lambda: float) -> None:
        super().__init__(source, settings, settings.num_envs)
        self.critic = critic_for(self.policy, settings).to(self.device)
        self.loss = self.make_loss().to(self.device)
        # With images, each state's value is worked out once, rather than again as the next state.
        shifted = bool(self.policy.encoder.images)
        self.gae = GAE(gamma=settings.gamma, lmbda=gae_lambda, value_network=self.critic, shifted=shifted)
        self.optimizer = self.adam(self.loss.parameters(), eps=1e-5)
        self.reward_scaler = RewardScaler(settings.gamma, self.env.batch_size.numel()).to(self.device)
        self.collector = self.make_collector(self.policy, settings.rollout_steps)
        steps = flatten(self.policy.actor)
        drawn = [key for step in steps if isinstance(step, Draw) for key in (step.action, step.log_prob)]
        self._learnt_from = [*(inputs_of(steps) or ()), *drawn, "advantage", "value_target"]
        # Images are estimated where episodes end, which is no fixed shape, and their convolutions set the time.
        self._estimate = self._with_advantages if shifted else self.captured_on_cpu(self._with_advantages)
        observe = self.policy.encoder.observe
        self._observe = self.captured_on_cpu(observe) if self.policy.encoder.normalize and not shifted else observe

    @classmethod
    def make_policy(cls, task: Task, settings: Any) -> Policy:
        return stochastic_policy(task, settings, settings.log_std_init)

    def make_loss(self) -> LossModule:
        raise NotImplementedError

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        yield samples

    def anneal(self, remaining: float) -> None:
        self.optimizer.lr = self.settings.lr * remaining

    def weights(self) -> Weights:
        critic, scaler = network_weights("critic", self.critic), module_weights("reward_scaler", self.reward_scaler)
        return joined(policy_weights(self.policy), critic, scaler)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **learner_state(self.weights(), self.optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        load_learner(self.weights(), self.optimizer, state["weights"], state["optimizer"])

    def iterate(self) -> Report:
        if self.settings.anneal:
            self.anneal(1 - self.steps / self.settings.steps)
        columns, returns = self.collect(self.collector)
        values = self.on_device(columns)
        with self.timing("advantage"):
            samples = self._estimate(values)
        with self.timing("update"):
            metrics = self._learn(samples)
            # Only now, so that the update saw the features that the actions were drawn from.
            self._observe({key: values[key] for key in self.policy.encoder.keys})
        return Report(metrics, returns)

    @torch.no_grad()
    def _with_advantages(self, values: Leaves) -> Leaves:
        """What the loss reads, with envs and time as one dimension."""
        reward, done = values["next", "reward"].float(), values["next", "done"]
        if self.settings.clip_rewards:
            reward = reward.clamp(-1, 1)
        if self.policy.encoder.images:  # Their features are not stored.
            values[FEATURES] = self.policy.encoder.encode(values)
        values["next", "reward"] = self.reward_scaler(reward, done) if self.settings.normalize_rewards else reward
        values["next", FEATURES] = self.policy.encoder.encode(inside(values, "next"))
        values.update(self.gae.estimate(values, BatchShape(done.shape[:2]), 1))
        return {key: values[key].flatten(0, 1) for key in self._learnt_from}

    @functools.cached_property
    def _terms(self) -> Any:
        return self.compiled(self.loss.terms)

    @functools.cached_property
    def _update(self) -> Any:
        return self.captured(self.update)

    def update(self, minibatch: Leaves, diagnose: bool) -> None:
        """One gradient step. It reads nothing back from the device, so that it can be captured."""
        terms = self._terms(dict(minibatch), BatchShape(minibatch["advantage"].shape[:1]), diagnose)
        self._norms.add_(self.optimizer.minimize(*[t for name, t in terms.items() if name.startswith("loss_")]))
        if diagnose:
            self.note(terms)

    @functools.cached_property
    def _norms(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=self.device)

    def _learn(self, samples: Leaves) -> dict[str, float]:
        minibatches, updates = self.minibatches(samples), 0
        self._norms.zero_()
        # Drawn as they are used: every epoch's shuffled copy of a batch of images would be large.
        for minibatch, following in itertools.pairwise(itertools.chain(minibatches, [None])):
            # On the CPU the statistics cost less than a second graph without them would.
            self._update(minibatch, following is None or self.has_cpu_graphs)
            updates += 1
        metrics = {**self.noted(), "grad_norm": self._norms.item() / updates}
        self.check_finite({name: value for name, value in metrics.items() if name.startswith(("loss_", "grad_"))})
        return metrics


class PPOTrainer(OnPolicyTrainer):
    loss: ClipPPOLoss

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, settings.gae_lambda)

    def make_loss(self) -> LossModule:
        return ClipPPOLoss(
            self.policy.actor,
            self.critic,
            clip_epsilon=self.settings.clip_epsilon,
            entropy_coeff=self.settings.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=True,
        )

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        count = len(samples["advantage"])
        parts = max(1, round(count / self.settings.batch_size))
        for _ in range(self.settings.epochs):
            if parts == 1:
                yield dict(samples)
                continue
            order = torch.randperm(count).to(self.device)
            columns = [column.index_select(0, order).tensor_split(parts) for column in samples.values()]
            yield from (dict(zip(samples, pieces, strict=True)) for pieces in zip(*columns, strict=True))

    def anneal(self, remaining: float) -> None:
        super().anneal(remaining)
        self.loss.clip_epsilon.fill_(self.settings.clip_epsilon * remaining)


class A2CTrainer(OnPolicyTrainer):
    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, settings.gae_lambda)

    def make_loss(self) -> LossModule:
        return A2CLoss(
            self.policy.actor,
            self.critic,
            entropy_coeff=self.settings.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
        )


class ReinforceTrainer(OnPolicyTrainer):
    """Returns are sums of real rewards. The baseline stands in only for what lies beyond the batch."""

    def __init__(self, source: Any, settings: Any) -> None:
        super().__init__(source, settings, gae_lambda=1.0)

    def make_loss(self) -> LossModule:
        return ReinforceLoss(self.policy.actor, self.critic, loss_critic_type="l2")
