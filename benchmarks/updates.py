"""PPO's and SAC's updates, and choosing actions, as one would write them with `torch.nn` alone.

Each is handed a way to minimise a loss, which is all that differs between the plain side and the captured one.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

Batch = dict[str, Tensor]
Minimizer = Callable[[Iterable[nn.Parameter]], Callable[[Tensor], object]]
Activation = Callable[[], nn.Module]

OBSERVATIONS, ACTIONS = 17, 6


@dataclass(frozen=True)
class Form:
    """A network, and its batch of `batch` rows. With a memory, those are sequences of `steps` steps."""

    activation: Activation
    batch: int
    width: int = 64
    layers: Literal["plain", "normed", "residual"] = "plain"
    memory: Literal["cell", "layer"] | None = None
    steps: int = 1


class Residual(nn.Module):
    def __init__(self, width: int, activation: Activation) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), activation(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


def network(form: Form, inputs: int, outputs: int) -> nn.Sequential:
    """Two hidden layers, or two residual blocks."""
    width = form.width
    if form.layers == "residual":
        hidden = [nn.Linear(inputs, width), Residual(width, form.activation), Residual(width, form.activation)]
    else:
        hidden = []
        for size in (inputs, width):
            norm = [nn.LayerNorm(width)] if form.layers == "normed" else []
            hidden += [nn.Linear(size, width), *norm, form.activation()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Memory(nn.Module):
    """From observations of shape [time, sequences, inputs] to as many of `size` features."""

    def __init__(self, form: Form, inputs: int) -> None:
        super().__init__()
        self.size = inputs if form.memory is None else form.width
        self.gru = (
            None if form.memory is None else {"cell": nn.GRUCell, "layer": nn.GRU}[form.memory](inputs, self.size)
        )

    def example(self, steps: int, sequences: int) -> Batch:
        if self.gru is None:
            return {}
        return {"state": torch.randn(sequences, self.size).tanh(), "reset": torch.rand(steps, sequences, 1) < 0.05}

    def forward(self, batch: Batch) -> Tensor:
        if self.gru is None:
            return batch["observation"]
        if isinstance(self.gru, nn.GRU):  # It cannot reset part of the way.
            return self.gru(batch["observation"], batch["state"][None])[0]
        state, states = batch["state"], []
        for observation, reset in zip(batch["observation"], batch["reset"], strict=True):
            state = self.gru(observation, state.masked_fill(reset, 0))
            states.append(state)
        return torch.stack(states)


class Job(nn.Module):
    """`run` is timed. It draws its own noise unless the batch has some, as it must when two sides are compared."""

    noise_shape: tuple[int, ...] = (0,)

    def example(self) -> Batch:
        raise NotImplementedError

    def run(self, batch: Batch) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def noise(self, batch: Batch) -> Tensor:
        return batch["noise"] if "noise" in batch else torch.randn(self.noise_shape)


class PPO(Job):
    """On CartPole's sizes. The actor and the critic share any memory."""

    def __init__(self, form: Form, minimizer: Minimizer) -> None:
        super().__init__()
        self.form, self.memory = form, Memory(form, 4)
        self.actor, self.critic = network(form, self.memory.size, 2), network(form, self.memory.size, 1)
        self.minimize = minimizer(self.parameters())

    def example(self) -> Batch:
        rows, shape = self.form.batch, (self.form.steps, self.form.batch // self.form.steps)
        return {
            "observation": torch.randn(*shape, 4),
            "action": torch.randint(2, (rows, 1)),
            "log_prob": math.log(0.5) + 0.2 * torch.randn(rows, 1),
            "advantage": torch.randn(rows, 1),
            "value_target": torch.randn(rows, 1),
            **self.memory.example(*shape),
        }

    def run(self, batch: Batch) -> tuple[Tensor, ...]:
        features = self.memory(batch).flatten(0, 1)
        log_probs = self.actor(features).log_softmax(-1)
        ratio = (log_probs.gather(-1, batch["action"]) - batch["log_prob"]).exp()
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        loss = 0.5 * mse_loss(self.critic(features), batch["value_target"]) - gain - 0.01 * entropy
        self.minimize(loss)
        return (loss.detach(),)


class SAC(Job):
    """On HalfCheetah's sizes: the critics, which train any memory, then the actor and alpha, then the targets."""

    def __init__(self, form: Form, minimizer: Minimizer) -> None:
        super().__init__()
        self.form, self.memory, self.noise_shape = form, Memory(form, OBSERVATIONS), (2, form.batch, ACTIONS)
        self.actor, self.log_alpha = network(form, self.memory.size, 2 * ACTIONS), nn.Parameter(torch.zeros(()))
        self.critics = nn.ModuleList(network(form, self.memory.size + ACTIONS, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.minimize_critics = minimizer([*self.critics.parameters(), *self.memory.parameters()])
        self.minimize_actor = minimizer([*self.actor.parameters(), self.log_alpha])
        self.target_pairs = list(self.targets.parameters()), list(self.critics.parameters())

    def example(self) -> Batch:
        rows, shape = self.form.batch, (self.form.steps + 1, self.form.batch // self.form.steps)
        return {
            "observation": torch.randn(*shape, OBSERVATIONS),
            "action": torch.rand(rows, ACTIONS) * 2 - 1,
            "reward": torch.randn(rows, 1),
            "terminated": torch.rand(rows, 1) < 0.05,
            **self.memory.example(*shape),
        }

    def _draw(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = self.actor(features).chunk(2, -1)
        log_scale = log_scale.clamp(-10, 2)
        unbounded = loc + log_scale.exp() * noise
        log_slope = 2 * (math.log(2) - unbounded - softplus(-2 * unbounded))
        log_prob = -0.5 * noise.square() - log_scale - 0.5 * math.log(2 * math.pi) - log_slope
        return unbounded.tanh(), log_prob.sum(-1, keepdim=True)

    @staticmethod
    def _values(critics: nn.ModuleList, features: Tensor, action: Tensor) -> list[Tensor]:
        both = torch.cat([features, action], -1)
        return [critic(both) for critic in critics]

    def run(self, batch: Batch) -> tuple[Tensor, ...]:
        remembered, noise = self.memory(batch), self.noise(batch)
        features, next_features = remembered[:-1].flatten(0, 1), remembered[1:].flatten(0, 1)
        with torch.no_grad():
            alpha, (action, log_prob) = self.log_alpha.exp(), self._draw(next_features, noise[0])
            soft_value = torch.minimum(*self._values(self.targets, next_features, action)) - alpha * log_prob
            target = batch["reward"] + 0.99 * soft_value.masked_fill(batch["terminated"], 0)
        first, second = self._values(self.critics, features, batch["action"])
        critic_loss = mse_loss(first, target) + mse_loss(second, target)
        self.minimize_critics(critic_loss)

        features = features.detach()
        action, log_prob = self._draw(features, noise[1])
        actor_loss = (alpha * log_prob - torch.minimum(*self._values(self.critics, features, action))).mean()
        self.minimize_actor(actor_loss - self.log_alpha * (log_prob.detach().mean() - ACTIONS))
        with torch.no_grad():
            torch._foreach_lerp_(*self.target_pairs, 0.005)
        return critic_loss.detach(), actor_loss.detach()


class Acting(Job):
    """Continuous actions and their log-probabilities, from standardised observations."""

    def __init__(self, form: Form, minimizer: Minimizer) -> None:
        super().__init__()
        self.form, self.noise_shape = form, (form.batch, ACTIONS)
        self.actor, self.log_scale = network(form, OBSERVATIONS, ACTIONS), nn.Parameter(torch.full((ACTIONS,), -0.5))
        self.mean, self.deviation = torch.randn(OBSERVATIONS), torch.rand(OBSERVATIONS) + 0.5

    def example(self) -> Batch:
        return {"observation": torch.randn(self.form.batch, OBSERVATIONS)}

    @torch.no_grad()
    def run(self, batch: Batch) -> tuple[Tensor, ...]:
        standard, noise = ((batch["observation"] - self.mean) / self.deviation).clamp(-10, 10), self.noise(batch)
        log_prob = -0.5 * noise.square() - self.log_scale - 0.5 * math.log(2 * math.pi)
        return (self.actor(standard) + self.log_scale.exp() * noise).clamp(-1, 1), log_prob.sum(-1)
