"""The networks that trainers build from a task and settings."""

import math
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.data.keys import Key
from canter.modules import MLP, ValueOperator
from canter.training.encoder import FEATURES, Encoder
from canter.training.heads import WithScale, head_for, mask_for
from canter.training.settings.base import AgentSettings
from canter.training.task import Task
from canter.training.vision import Vision, VisionNetwork

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
SEEN = "_seen"  # The features after the convolutions.


def make_network(
    encoder: Encoder,
    outputs: int,
    settings: AgentSettings,
    last_gain: float | None = None,
    extra_inputs: int = 0,
) -> nn.Module:
    """A network of the encoder's features, and then of `extra_inputs` more values, such as an action.

    Images pass through convolutions first.
    """
    if not encoder.images:
        return make_mlp(encoder.width + extra_inputs, outputs, settings, last_gain)
    vision = Vision(encoder.images, encoder.width, orthogonal=last_gain is not None)
    return VisionNetwork(vision, make_mlp(vision.out_features + extra_inputs, outputs, settings, last_gain))


def make_mlp(inputs: int, outputs: int, settings: AgentSettings, last_gain: float | None = None) -> MLP:
    """With `last_gain`, weights start orthogonal and the last layer's are scaled by it."""
    mlp = MLP(inputs, outputs, num_cells=settings.hidden, activation_class=ACTIVATIONS[settings.activation])
    if last_gain is not None:
        layers = [layer for layer in mlp if isinstance(layer, nn.Linear)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return mlp


class _Emptied(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[..., :0]


class Policy(TensorDictSequential):
    """Observations to the env's actions: the encoder, then the actor, then what puts its draws in the env's terms."""

    def __init__(self, encoder: Encoder, actor: Any, *decoders: Any) -> None:
        # Whatever a policy writes is stored with every step, and an image's features are as large as the image.
        bulky = [key for key in (FEATURES, SEEN) if encoder.images and key in (FEATURES, *actor.out_keys)]
        emptied = [TensorDictModule(_Emptied(), [key], [key]) for key in bulky]
        super().__init__(TensorDictModule(encoder, encoder.keys, [FEATURES]), actor, *decoders, *emptied)

    @property
    def encoder(self) -> Encoder:
        return self.module[0].module

    @property
    def actor(self) -> Any:
        return self.module[1]


class _Split(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self.widths, -1)


def stochastic_policy(task: Task, settings: AgentSettings, log_std: float) -> Policy:
    """One MLP, with a distribution for each part of the action."""
    encoder = Encoder(task.observation_specs, settings.normalize_observations)
    masks = {key: mask_for(key, spec, task.observation_specs) for key, spec in task.action_specs.items()}
    heads = {key: head_for(spec, masks[key] is not None) for key, spec in task.action_specs.items()}
    widths, outputs = [head.width for head in heads.values()], [f"_output_{i}" for i in range(len(heads))]
    network = make_network(encoder, sum(widths), settings, last_gain=0.01)
    steps, reads = [], FEATURES
    if isinstance(network, VisionNetwork):  # A step of its own, which the critic shares.
        steps, reads, network = [TensorDictModule(network.vision, [FEATURES], [SEEN])], SEEN, network.mlp
    steps.append(
        TensorDictModule(network if len(heads) == 1 else nn.Sequential(network, _Split(widths)), [reads], outputs)
    )
    decoders = []
    for i, (key, head) in enumerate(heads.items()):
        inputs: dict[str, Key | None] = {"logits": outputs[i], "mask": masks[key]}
        if head.continuous:
            inputs = {"loc": outputs[i], "scale": f"_scale_{i}"}
            steps.append(TensorDictModule(WithScale(head.width, log_std), [outputs[i]], list(inputs.values())))
        draw = key if head.decoder is None else f"_draw_{i}"
        steps.append(
            ProbabilisticTensorDictModule(
                {name: source for name, source in inputs.items() if source is not None},
                [draw],
                distribution_class=head.family,
                distribution_kwargs=head.options,
                return_log_prob=True,
                log_prob_key=f"_log_prob_{i}",
            )
        )
        if head.decoder is not None:
            decoders.append(TensorDictModule(head.decoder, [draw], [key]))
    return Policy(encoder, TensorDictSequential(*steps), *decoders)


def critic_for(policy: Policy, settings: AgentSettings) -> Any:
    """The value of a stochastic policy's features. It shares the policy's convolutions, if there are any."""
    if not policy.encoder.images:
        return ValueOperator(make_network(policy.encoder, 1, settings, last_gain=1.0), [FEATURES])
    trunk = policy.actor.module[0]
    return TensorDictSequential(trunk, ValueOperator(make_mlp(trunk.module.out_features, 1, settings, 1.0), [SEEN]))
