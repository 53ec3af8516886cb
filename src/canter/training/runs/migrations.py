"""Checkpoints of earlier formats, brought up to the present one. Each step turns version N into N + 1.

A step reads only the saved tree and the run's configuration. It builds no module and shares no names with the code
that saves, so it stays right however that changes.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence

from torch import Tensor

from canter.data.files import State
from canter.errors import InputError
from canter.training.runs.config import Config
from canter.training.settings.base import recorded

Tensors = dict[str, Tensor]


def migrate(state: State, version: int, config: Config) -> State:
    """A checkpoint of the given version, in the present format."""
    try:
        for earlier in range(version, CHECKPOINT_FORMAT):
            state = _STEPS[earlier](state, config)
    except (KeyError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The checkpoint, of format {version}, does not fit config.toml: {reason}.") from error
    return state


# Format 1 holds modules' state dicts, whose keys are positions. Each MLP is one tensor, "flat": every layer's weight
# and then its bias. Adam's state is three lists, in the order of the trained tensors in those state dicts.

_CONVOLUTION = re.compile(r"networks\.(\d+)\.(\d+)\.(weight|bias)$")
_ENCODER, _ACTOR, _EXPLORATION = "module.0.module.", "module.1.", "module.2.module."
_REPLACED = ("policy", "critic", "reward_scaler", "loss", "cloner", "optimizer")


def _name_weights(state: State, config: Config) -> State:
    """Format 1 to 2."""
    old, algorithm, hidden = state["trainer"], config.algorithm, vars(config.settings).get("hidden", ())
    if algorithm == "grpo":  # Its weights had names already.
        trained = [{name: weight} for name, weight in (old["weights"] or {}).items()]
        new = {**old, "optimizer": old["optimizer"] and _adam(old["optimizer"], trained)}
    elif "groups" in old:
        new = {**old, "groups": {name: _learner(group, algorithm, hidden) for name, group in old["groups"].items()}}
    else:
        new = _learner(old, algorithm, hidden)
    return {**state, "trainer": new}


def _learner(old: State, algorithm: str, hidden: Sequence[int]) -> State:
    new = {key: value for key, value in old.items() if key not in _REPLACED}
    outputs = _actor_outputs(algorithm, [part["spec"] for part in old["task"]["actions"]])
    actor = _network("actor", _under(_ACTOR, old["policy"]), hidden, outputs)
    others = [
        _under(_ENCODER, old["policy"], "encoder."),
        _under(_EXPLORATION, old["policy"], "exploration."),
        _under("", old.get("reward_scaler", {}), "reward_scaler."),
    ]
    if algorithm == "bc":
        cloner = old["cloner"]
        trained = _network("student", _under(_ACTOR, cloner["student"]), hidden, outputs)
        optimizer = cloner["optimizer"]
        new |= {"dataset": cloner["dataset"], "best_loss": cloner["best"]}
    elif algorithm in ("ppo", "a2c", "reinforce"):
        # Convolutions outside a "vision" module are the actor's, and were saved twice.
        own = {key: x for key, x in old["critic"].items() if ".vision." in key or not _CONVOLUTION.search(key)}
        trained, optimizer = actor + _network("critic", own, hidden, 1), old["optimizer"]
    else:
        loss, optimizer = old["loss"], old["optimizer"]
        critics = {"dqn": None, "ddpg": "value_network"}.get(algorithm, "qvalue_network")
        trained = actor + (_ensemble("critics", _under(f"{critics}.", loss), hidden) if critics else [])
        others += _ensemble("target_critics", _under(f"target_{critics}.", loss), hidden) if critics else []
        target = "target_value_network." if algorithm == "dqn" else "target_actor_network."
        others += _network("target_actor", _under(target, loss), hidden, outputs)
        if algorithm == "iql":
            trained += _network("value", _under("value_network.", loss), hidden, 1)
        if "log_alpha" in loss:  # It is Adam's first parameter, unless it is fixed.
            learnt = len(optimizer["step"]) > len(trained)
            (trained if learnt else others).insert(0, {"log_alpha": loss["log_alpha"]})
    weights = {name: tensor for pieces in (*actor, *trained, *others) for name, tensor in pieces.items()}
    return {**new, "weights": weights, "optimizer": _adam(optimizer, trained)}


def _under(prefix: str, tensors: Tensors, renamed: str = "") -> Tensors:
    return {renamed + key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _actor_outputs(algorithm: str, specs: list[State]) -> int:
    """The width of the actor's last layer, for an action with these parts."""
    reals = sum(math.prod(spec["shape"]) for spec in specs if not _choices(spec))
    choices = [count for spec in specs for count in _choices(spec)]
    if algorithm == "dqn":
        return math.prod(choices)
    return 2 * reals if algorithm in ("sac", "redq", "cql") else reals + sum(choices)


def _choices(spec: State) -> list[int]:
    """How many options each choice of a saved spec has."""
    kind, shape = spec["kind"], spec["shape"]
    if kind == "MultiCategorical":
        return spec["nvec"].flatten().tolist()
    if kind == "OneHot":
        return [shape[-1]] * math.prod(shape[:-1])
    if kind in ("Categorical", "Binary"):
        return [spec["n"] if kind == "Categorical" else 2] * math.prod(shape)
    return []


def _ensemble(name: str, old: Tensors, hidden: Sequence[int]) -> list[Tensors]:
    members = dict.fromkeys(key.partition(".")[0] for key in old)
    return [pieces for n in members for pieces in _network(f"{name}.{n}", _under(f"{n}.", old), hidden, 1)]


def _network(name: str, old: Tensors, hidden: Sequence[int], outputs: int) -> list[Tensors]:
    """For each of a network's saved tensors, in order, what it becomes."""
    found, scales = [], itertools.count()
    for key, tensor in old.items():
        if match := _CONVOLUTION.search(key):
            image, position, kind = match.groups()  # Every other position is an activation's.
            found.append({f"{name}.images.{image}.layers.{int(position) // 2}.{kind}": tensor})
        elif key.endswith(".log_std"):
            found.append({f"{name}.log_std.{next(scales)}": tensor})
        elif key.endswith(".flat"):
            found.append(_layers(name, tensor, [*hidden, outputs]))
        else:
            raise ValueError(f"there is no place for the weight {key} of {name}")
    return found


def _layers(name: str, flat: Tensor, widths: list[int]) -> Tensors:
    """Unpack an MLP. Its number of inputs is what the other layers leave room for."""
    later = sum((before + 1) * width for before, width in itertools.pairwise(widths))
    inputs, left = divmod(flat.numel() - later - widths[0], widths[0])
    if inputs < 1 or left:
        raise ValueError(f"the {flat.numel()} weights of {name} cannot be layers of widths {widths}")
    shapes: dict[str, Sequence[int]] = {}
    for number, (before, width) in enumerate(itertools.pairwise([inputs, *widths])):
        shapes |= {f"{name}.layers.{number}.weight": (width, before), f"{name}.layers.{number}.bias": (width,)}
    return _split(flat, shapes)


def _split(packed: Tensor, shapes: dict[str, Sequence[int]]) -> Tensors:
    sizes = [math.prod(shape) for shape in shapes.values()]
    if packed.numel() != sum(sizes):
        raise ValueError(f"Adam's state for {next(iter(shapes))} has {packed.numel()} values, not {sum(sizes)}")
    pieces = packed.flatten().split(sizes)
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def _adam(old: State, trained: list[Tensors]) -> State:
    if len(old["step"]) != len(trained):
        raise ValueError(f"Adam has state for {len(old['step'])} parameters, not {len(trained)}")
    new: State = {}
    for pieces, step, *moments in zip(trained, old["step"], old["exp_avg"], old["exp_avg_sq"], strict=True):
        means, squares = (_split(moment, {name: x.shape for name, x in pieces.items()}) for moment in moments)
        new |= {name: {"step": step, "exp_avg": means[name], "exp_avg_sq": squares[name]} for name in pieces}
    return new


def _record_settings(state: State, config: Config) -> State:
    """Format 2 to 3. Only config.toml knows what made such a checkpoint, which has no steps awaiting their returns."""
    trainer = {**state["trainer"], "pending": {}} if "collector" in state["trainer"] else state["trainer"]
    return {**state, "algorithm": config.algorithm, "settings": recorded(config.settings), "trainer": trainer}


_STEPS: dict[int, Callable[[State, Config], State]] = {1: _name_weights, 2: _record_settings}
CHECKPOINT_FORMAT = max(_STEPS) + 1
