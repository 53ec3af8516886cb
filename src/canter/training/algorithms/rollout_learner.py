"""What learning from each round's own steps takes: values, lambda returns, and gradient steps on samples of those."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter.data.keys import Key, Leaves
from canter.graphs.cpu import Replayed
from canter.modules.program import BatchShape, flatten, inputs_of
from canter.objectives import GAE, LossModule
from canter.processes import ranks
from canter.training.agents.encoder import FEATURES
from canter.training.agents.memory import NEXT_STATE, STARTS, STATE, Memory
from canter.training.agents.networks import TEAM
from canter.training.agents.noise import NOISE
from canter.training.agents.policy import PRIVILEGED, Policy
from canter.training.agents.rewards import RewardScaler
from canter.training.agents.task import DONE, REWARD
from canter.training.algorithms.learner import Learner, Notes, Terms
from canter.training.settings.on_policy import RolloutSettings

S = TypeVar("S", bound=RolloutSettings, covariant=True)


class RolloutLearner(Learner[S]):
    """It learns from a batch of [envs, time] once. Subclasses make a critic and a loss, and may split the batch up.

    For a group of agents, `team_width` is not None. Its batches then differ in size, and the critic reads that many
    features of the team.
    """

    takes_memory = True

    def __init__(self, policy: Policy, settings: S, team_width: int | None = None) -> None:
        super().__init__(policy, settings)
        self.ragged, self.critic = team_width is not None, self.make_critic(team_width or 0).to(self.device)
        self.loss = self.make_loss().to(self.device)
        trained = [*self.loss.parameters(), *policy.memory.parameters()]
        self.optimizer = self.adam(trained, settings.lr, settings.max_grad_norm, eps=1e-5)
        self.reward_scaler = RewardScaler(settings.gamma).to(self.device)
        # With images, each state's value is worked out once, rather than again as the next state.
        shifted = bool(policy.encoder.images) and not (self.ragged or policy.recurrent or policy.privileged)
        gae = GAE(gamma=settings.gamma, lmbda=settings.trace_decay, value_network=self.critic, shifted=shifted)
        read = [*(inputs_of(flatten(policy.actor)) or ()), *policy.stored, *[TEAM] * bool(team_width)]
        read += ["state_value"] * bool(vars(settings).get("clip_value"))
        read += [PRIVILEGED] * (policy.privileged is not None)
        read = [key for key in read if key not in (NEXT_STATE, NOISE)]
        estimate = partial(_with_advantages, policy, gae, self.reward_scaler, settings, [*dict.fromkeys(read)])
        fixed = not (shifted or self.ragged)  # A graph needs shapes that do not follow the episodes.
        self._estimate = self.captured(estimate, on_gpu=False) if fixed else estimate
        self._observe = self.captured(policy.observe, on_gpu=False) if fixed else policy.observe
        self._notes, self._norms = Notes(self.device), torch.zeros((), device=self.device)
        self._carried = torch.zeros(0, device=self.device)
        terms = partial(_terms_of_sequences, policy.recurrent, self.loss) if policy.recurrent else self.loss.terms
        adapt = self.adaptive_rate()
        descend = self.descent(partial(_terms_of, self.compiled(terms), adapt is not None), adapt)
        step = partial(_gradient_step, descend, self._notes, self._norms)
        self.gradient_step = self.captured(step)

    def make_critic(self, team_width: int) -> TensorDictModuleBase:
        """What writes the "state_value" that returns bootstrap from."""
        raise NotImplementedError

    def make_loss(self) -> LossModule:
        """Of `self.policy.actor` and `self.critic`."""
        raise NotImplementedError

    def parts(self) -> Mapping[str, nn.Module | Tensor]:
        return {"critic": self.critic, "reward_scaler": self.reward_scaler}

    def adaptive_rate(self) -> Callable[[Terms], None] | None:
        """What is shown each gradient step's terms before the step, to set its learning rate."""
        return None

    def minibatches(self, samples: Leaves) -> Iterator[Leaves]:
        yield samples

    @property
    def reads_each_step(self) -> bool:
        """Whether `has_gone_far` is asked after each gradient step."""
        return False

    def has_gone_far(self) -> bool:
        """Whether to leave the rest of the minibatches."""
        return False

    def latest_terms(self) -> dict[str, float]:
        """Of the last gradient step."""
        return self._notes.read()

    def with_advantages(self, batch: Leaves) -> Leaves:
        """What the loss reads, with envs and time as one dimension, or for a memory as [sequences, time]."""
        if len(self._carried) != len(batch[DONE]):
            self._carried = self._carried.new_zeros(len(batch[DONE]))
        return self._estimate(batch, self._carried)

    def update(self, batch: Leaves) -> dict[str, float]:
        """Returns the last step's terms, and the mean norm of the gradients."""
        # Drawn as they are used: every epoch's shuffled copy of a batch of images would be large.
        minibatches, steps = self.minibatches(self.with_advantages(batch)), 0
        following: Leaves | None = next(minibatches)
        step, previous = self.gradient_step, None
        self._norms.zero_()
        while (minibatch := following) is not None:
            following, steps = next(minibatches, None), steps + 1
            if not (minibatch is previous and isinstance(step, Replayed) and step.again()):
                # On the CPU the statistics cost less than a second graph without them would.
                step(minibatch, following is None or isinstance(step, Replayed) or self.reads_each_step)
            previous = minibatch
            if self.reads_each_step and self.has_gone_far():
                break
        if seen := self.policy.normalized_keys:  # Only now, so that the update saw the features that the actor did.
            self._observe({key: batch[key] for key in seen})
        return {**self.latest_terms(), "grad_norm": self._norms.item() / steps}


def shuffled(samples: Leaves, batch_size: int, epochs: int, parts: int = 0) -> Iterator[Leaves]:
    """Passes over all the samples, in minibatches of about `batch_size` steps, or in that many `parts`."""
    count, device = len(samples["advantage"]), samples["advantage"].device
    parts = min(parts or max(1, round(samples["advantage"].numel() / batch_size)), count)
    if (parts := ranks.least(parts)) == 1:  # The groups of several learners differ in size.
        yield from itertools.repeat(samples, epochs)
        return
    for _ in range(epochs):
        order = torch.randperm(count).to(device)
        columns = [column.index_select(0, order).tensor_split(parts) for column in samples.values()]
        yield from (dict(zip(samples, each, strict=True)) for each in zip(*columns, strict=True))


@torch.no_grad()
def _with_advantages(
    policy: Policy,
    gae: GAE,
    scaler: RewardScaler,
    settings: RolloutSettings,
    read: list[Key],
    batch: Leaves,
    carried: Tensor,
) -> Leaves:
    reward = batch[REWARD].float().clamp(-1, 1) if settings.clip_rewards else batch[REWARD].float()
    reward = scaler(reward, batch[DONE], carried) if settings.normalize_rewards else reward
    values = {**policy.inputs(batch), **batch, **policy.next_inputs(batch), REWARD: reward}
    values.update(gae.estimate(values, BatchShape(reward.shape[:2]), 1))
    if policy.recurrent is None:
        return {key: values[key].flatten(0, 1) for key in (*read, "advantage", "value_target")}
    restarts = batch[DONE].roll(1, 1)
    restarts[:, 0] = True
    values |= {**policy.encoded(batch), STARTS: restarts}
    # Sequences run on from one env into the next, and the last is filled up from the first.
    count = restarts.numel()
    length = min(settings.sequence_length, vars(settings).get("batch_size", count))
    rows = torch.arange(-(-count // length) * length, device=restarts.device).view(-1, length) % count
    return {key: values[key].flatten(0, 1)[rows] for key in (*read, "advantage", "value_target", STARTS)}


def _terms_of_sequences(memory: Memory, loss: LossModule, sequences: Leaves, _: BatchShape, diagnose: bool) -> Terms:
    values = {**sequences, **memory(sequences[FEATURES], sequences[STATE], sequences[STARTS])}
    values = {key: value.flatten(0, 1) for key, value in values.items()}
    return loss.terms(values, BatchShape(values[FEATURES].shape[:1]), diagnose)


def _terms_of(terms: Callable[..., Terms], always: bool, minibatch: Leaves, diagnose: bool) -> Terms:
    return terms(dict(minibatch), BatchShape(minibatch["advantage"].shape[:1]), diagnose or always)


def _gradient_step(
    descend: Callable[..., Terms], notes: Notes, norms: Tensor, minibatch: Leaves, diagnose: bool
) -> None:
    terms = descend(minibatch, diagnose or ranks.size() > 1)  # One graph, not two.
    norms.add_(terms.pop("grad_norm"))
    if diagnose:
        notes.write(terms)
