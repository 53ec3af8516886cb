"""The one place where networks are built, and the kinds of policy that are made of them."""

import math

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from canter.data import Bounded, Categorical
from canter.envs.seeding import keeping_generators
from canter.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    IndependentNormal,
    OrnsteinUhlenbeckProcessModule,
    QValueModule,
    TanhNormal,
    ValueOperator,
    distributions,
)
from canter.objectives.returns import Atoms, Quantiles, Returns
from canter.training.agents.custom import CustomEncoder
from canter.training.agents.decoders import ACTION, MASK, ContinuousAction, Decoder, DiscreteAction, SeparateActions
from canter.training.agents.encoder import FEATURES, Encoder
from canter.training.agents.heads import WithScale
from canter.training.agents.layers import Dueling, dense
from canter.training.agents.memory import Memory
from canter.training.agents.noise import NOISE, ColoredNoise, Redraw, SquashedRedraw
from canter.training.agents.policy import Policy
from canter.training.agents.task import Task
from canter.training.agents.trunk import Trunk, TrunkNetwork
from canter.training.agents.vision import Vision
from canter.training.settings.base import AgentSettings
from canter.training.settings.memory import MemorySettings, remembers
from canter.training.settings.off_policy import DeterministicSettings, DQNSettings, OffPolicySettings, SoftSettings
from canter.training.settings.on_policy import PQNSettings, RolloutSettings

TEAM = "_team"  # What a central critic sees of the other agents.
VALUES, Q_VALUE = "action_value", "state_action_value"  # What a greedy actor writes, and what a Q-critic does.
_SEEN = "_seen"  # The features after the trunk.
_OU_PULL = 0.15


def make_network(
    inputs: Encoder | Trunk | int,
    outputs: int,
    settings: AgentSettings,
    last_gain: float | None = None,
    extra_inputs: int = 0,
    *,
    critic: bool = False,
) -> nn.Module:
    """A network of an encoder's features, or of that many values, and then of `extra_inputs` more, such as an action.

    The features first pass through the user's encoder or through convolutions, if there are any, or through a given
    trunk. With `last_gain`, weights start orthogonal and the last layer's are scaled. A `critic` has its own widths.
    """
    if isinstance(inputs, Encoder):
        inputs = _trunk(inputs, settings, last_gain is not None) or inputs.width
    if not isinstance(inputs, int):
        head = make_network(inputs.out_features, outputs, settings, last_gain, extra_inputs, critic=critic)
        return TrunkNetwork(inputs, head)
    widths = settings.critic_widths if critic else settings.actor_widths
    return dense(inputs + extra_inputs, outputs, widths, settings, last_gain)


def _trunk(encoder: Encoder, settings: AgentSettings, orthogonal: bool) -> Trunk | None:
    if settings.encoder:
        return encoder.custom(settings.encoder)
    return Vision(encoder.images, encoder.width, orthogonal, settings.vision == "impala") if encoder.images else None


def check_encoder(policy: Policy, settings: AgentSettings) -> None:
    """Before training, that the user's encoder can be made again as it will have been trained."""
    for own in [module for module in policy.modules() if isinstance(module, CustomEncoder)][:1]:
        with keeping_generators():
            own.check_twin(policy.encoder.custom(settings.encoder), settings.encoder, policy.encoder.example())


def _encoder(task: Task, settings: AgentSettings) -> Encoder:
    return Encoder(task.seen, task.images, settings.normalize_observations, task.scale_bytes, bool(settings.encoder))


def _memory(
    task: Task, encoder: Encoder, decoder: Decoder, settings: AgentSettings, critics: bool = True
) -> Memory | None:
    """Any trunk comes before it. The `critics` have one of each to themselves, unless they share the actor's."""
    if not (isinstance(settings, MemorySettings) and remembers(settings)):
        return None
    critics = critics and task.privileged is None
    apart = critics and (not settings.share_encoder or vars(settings).get("central_critic", False))
    actions, replayed = decoder.embedded * settings.remember_actions, isinstance(settings, OffPolicySettings)
    trunks = [_trunk(encoder, settings, not replayed) for _ in range(1 + apart)]
    return Memory(encoder, trunks, actions, settings, led_by_critics=critics and replayed and not apart)


def _read(encoder: Encoder, memory: Memory | None) -> Encoder | int:
    return encoder if memory is None else memory.width


def _acting(task: Task, encoder: Encoder | int, outputs: int, settings: AgentSettings) -> nn.Module:
    """Of an actor that has Q-networks. A trunk that they share learns from them alone."""
    network = make_network(encoder, outputs, settings)
    if isinstance(network, TrunkNetwork):
        network.trains_trunk = not settings.share_encoder or task.privileged is not None
    return network


def _critics_input(policy: Policy, settings: AgentSettings) -> Encoder | Trunk | int:
    if policy.privileged is not None:
        return policy.privileged
    if policy.recurrent is not None:
        return policy.recurrent.width
    trunks = [module.trunk for module in policy.actor.modules() if isinstance(module, TrunkNetwork)]
    return trunks[0] if trunks and settings.share_encoder else policy.encoder


class _Split(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.widths = widths

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self.widths, -1)


def stochastic_policy(task: Task, settings: AgentSettings, log_std: float) -> Policy:
    """One network, with a distribution for each part of the action. Each step stores its draws and features."""
    encoder, decoder = _encoder(task, settings), SeparateActions(task)
    memory = _memory(task, encoder, decoder, settings, critics=isinstance(settings, RolloutSettings))
    network = make_network(_read(encoder, memory), decoder.width, settings, last_gain=0.01)
    steps, reads, outputs = {}, FEATURES, [f"_output_{i}" for i in range(len(decoder.heads))]
    if isinstance(network, TrunkNetwork):  # A step of its own, which the critic can share.
        steps["trunk"], reads, network = TensorDictModule(network.trunk, [FEATURES], [_SEEN]), _SEEN, network.mlp
    split = nn.Sequential(network, _Split([head.width for head in decoder.heads])) if outputs[1:] else network
    steps["network"] = TensorDictModule(split, [reads], outputs)
    written = [] if encoder.images or memory else [FEATURES]  # An image's features are as large as the image.
    for i, head in enumerate(decoder.heads):
        inputs = {"logits": outputs[i], **({"mask": f"{MASK}_{i}"} if head.masked else {})}
        if head.continuous:
            inputs = {"loc": outputs[i], "scale": f"_scale_{i}"}
            steps[f"scale_{i}"] = TensorDictModule(WithScale(head.width, log_std), [outputs[i]], list(inputs.values()))
        written += [f"_draw_{i}", f"_log_prob_{i}"]
        steps[f"draw_{i}"] = ProbabilisticTensorDictModule(
            inputs,
            [decoder.draws[i]],
            distribution_class=head.family,
            distribution_kwargs=head.options,
            return_log_prob=True,
            log_prob_key=written[-1],
        )
    noise = _redrawing(decoder, vars(settings).get("noise_color", 0))
    return Policy(task, encoder, TensorDictSequential(steps), decoder, written, noise, kind="stochastic", memory=memory)


def _redrawing(decoder: SeparateActions, color: float) -> TensorDictModule | None:
    widths = {i: head.width for i, head in enumerate(decoder.heads) if head.continuous}
    if not (color and widths):
        return None
    reads = [f"_{part}_{i}" for i in widths for part in ("output", "scale", "draw", "log_prob")]
    writes = [f"_{part}_{i}" for i in widths for part in ("draw", "log_prob")]
    return TensorDictModule(Redraw(ColoredNoise(sum(widths.values()), color)), [NOISE, *reads], [NOISE, *writes])


class _Quantiles(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        quantiles = outputs.unflatten(-1, (-1, self.count))
        return quantiles.mean(-1), quantiles


def _q_network(encoder: Encoder | int, actions: int, settings: AgentSettings) -> TensorDictModule:
    count = vars(settings).get("quantiles", 0)
    if vars(settings).get("dueling"):
        trunk, width = (
            (None, encoder) if isinstance(encoder, int) else (_trunk(encoder, settings, False), encoder.width)
        )
        streams = Dueling(trunk.out_features if trunk else width, actions, count or 1, settings)
        network: nn.Module = TrunkNetwork(trunk, streams) if trunk else streams
    else:
        network = make_network(encoder, actions * (count or 1), settings)
    if count:
        return TensorDictModule(nn.Sequential(network, _Quantiles(count)), [FEATURES], [VALUES, "action_quantiles"])
    return TensorDictModule(network, [FEATURES], [VALUES])


def greedy_policy(task: Task, settings: AgentSettings) -> Policy:
    """The best of a Q-network's allowed actions. Online, with a falling chance, a random one."""
    encoder, decoder = _encoder(task, settings), DiscreteAction(task)
    spec, mask = Categorical(decoder.width), MASK if decoder.masked else None
    written, exploration = [VALUES, "chosen_action_value"], None
    memory = _memory(task, encoder, decoder, settings, critics=False)
    actor = TensorDictSequential(
        _q_network(_read(encoder, memory), decoder.width, settings),
        QValueModule(action_mask_key=mask, out_keys=[ACTION, *written], spec=spec),
    )
    if isinstance(settings, DQNSettings | PQNSettings):
        falling = max(1, round(settings.exploration_fraction * settings.steps))
        exploration = EGreedyModule(spec, 1.0, settings.final_epsilon, falling, action_key=ACTION, action_mask_key=mask)
    written += [ACTION] if isinstance(settings, PQNSettings) else []
    return Policy(task, encoder, actor, decoder, written, exploration, kind="greedy", memory=memory)


def categorical_policy(task: Task, settings: AgentSettings) -> Policy:
    """One distribution over all the allowed combinations of choices, beside Q-networks."""
    encoder, decoder = _encoder(task, settings), DiscreteAction(task)
    memory = _memory(task, encoder, decoder, settings)
    inputs = {"logits": "logits", **({"mask": MASK} if decoder.masked else {})}
    family = distributions.MaskedCategorical if decoder.masked else distributions.Categorical
    actor = TensorDictSequential(
        TensorDictModule(_acting(task, _read(encoder, memory), decoder.width, settings), [FEATURES], ["logits"]),
        ProbabilisticTensorDictModule(inputs, [ACTION], distribution_class=family),
    )
    return Policy(task, encoder, actor, decoder, ["logits"], kind="categorical", memory=memory)


def deterministic_policy(task: Task, settings: AgentSettings) -> Policy:
    """A squashed network's output. Online, noise is added while exploring."""
    encoder, decoder = _encoder(task, settings), ContinuousAction(task)
    memory = _memory(task, encoder, decoder, settings)
    network = nn.Sequential(_acting(task, _read(encoder, memory), decoder.width, settings), nn.Tanh())
    actor = TensorDictModule(network, [FEATURES], [ACTION])
    noise = _action_noise(decoder.width, settings) if isinstance(settings, DeterministicSettings) else None
    return Policy(task, encoder, actor, decoder, exploration=noise, kind="deterministic", memory=memory)


def _action_noise(width: int, settings: DeterministicSettings) -> TensorDictModule:
    level = Bounded(-1, 1, (width,)), settings.noise, settings.noise
    if settings.noise_type == "normal":
        return AdditiveGaussianModule(*level, action_key=ACTION)
    sigma = math.sqrt(_OU_PULL * (2 - _OU_PULL))  # The process then has a deviation of 1.
    return OrnsteinUhlenbeckProcessModule(
        *level, theta=_OU_PULL, sigma=sigma, dt=1, action_key=ACTION, is_init_key=None
    )


class _LocAndScale(nn.Module):
    def forward(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = outputs.chunk(2, -1)
        return loc, log_scale.clamp(-10, 2).exp()


def normal_policy(task: Task, settings: AgentSettings, squashed: bool = True) -> Policy:
    """A normal that is `squashed` into the bounds, or else a plain one around a squashed mean."""
    encoder, decoder, written = _encoder(task, settings), ContinuousAction(task), ["loc", "scale"]
    memory, noise = _memory(task, encoder, decoder, settings), None
    network = _acting(task, _read(encoder, memory), decoder.width * (1 + squashed), settings)
    head = [_LocAndScale()] if squashed else [nn.Tanh(), WithScale(decoder.width, 0.0)]
    actor = TensorDictSequential(
        TensorDictModule(nn.Sequential(network, *head), [FEATURES], written),
        ProbabilisticTensorDictModule(
            written, [ACTION], distribution_class=TanhNormal if squashed else IndependentNormal
        ),
    )
    if color := vars(settings).get("noise_color"):
        redraw = SquashedRedraw(ColoredNoise(decoder.width, color))
        noise = TensorDictModule(redraw, [NOISE, *written, ACTION], [NOISE, ACTION])
    kind = "squashed normal" if squashed else "deterministic"
    return Policy(task, encoder, actor, decoder, written, noise, kind=kind, memory=memory)


def value_critic(policy: Policy, settings: AgentSettings, team_width: int = 0) -> TensorDictModuleBase:
    """For a stochastic policy, whose trunk it may share. One that sees a team as well has its own."""
    if team_width or policy.recurrent or policy.privileged or not (settings.share_encoder and policy.encoder.has_trunk):
        network = make_network(
            policy.privileged or _read(policy.encoder, policy.recurrent), 1, settings, 1.0, team_width, critic=True
        )
        return ValueOperator(network, [policy.critic_features, *[TEAM] * bool(team_width)])
    trunk = policy.actor["trunk"]
    head = make_network(trunk.module.out_features, 1, settings, 1.0, critic=True)
    return TensorDictSequential(trunk, ValueOperator(head, [_SEEN]))


def state_critic(policy: Policy, settings: AgentSettings) -> TensorDictModule:
    """V(s), beside Q-networks."""
    return ValueOperator(
        make_network(_critics_input(policy, settings), 1, settings, critic=True), [policy.critic_features]
    )


def q_critics(policy: Policy, settings: AgentSettings, count: int) -> list[TensorDictModule]:
    """Each values the action that it reads, or all the discrete ones."""
    inputs, width = _critics_input(policy, settings), policy.decoder.width
    if isinstance(policy.decoder, DiscreteAction):
        outputs, extra, reads = width, 0, [policy.critic_features]
    else:
        outputs, extra, reads = returns_of(settings)[1], width, [policy.critic_features, ACTION]
    networks = [make_network(inputs, outputs, settings, extra_inputs=extra, critic=True) for _ in range(count)]
    return [TensorDictModule(network, reads, [Q_VALUE]) for network in networks]


def returns_of(settings: AgentSettings) -> tuple[Returns | None, int]:
    """How to read a critic's outputs, if they are a distribution, and how many there are."""
    if not isinstance(settings, SoftSettings) or settings.critic_output == "scalar":
        return None, 1
    if settings.critic_output == "quantile":
        return Quantiles(settings.dropped_quantiles), settings.quantiles
    return Atoms(settings.value_limit), settings.atoms
