"""Running an actor and several critics so that no network sees the same input twice."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torch.compiler import is_compiling

from canter.data.keys import Key, Leaves, missing_key
from canter.graphs.tracing import has_hooks, runs_eagerly
from canter.modules.mlp import MLP, apply_layer
from canter.modules.program import Batch, Call, Step, borrowed_from, flatten, inputs_of, run, split_trunk
from canter.objectives.targets import copy_of

# A GPU gains from every launch saved. Compiled CPU code gains only for many critics with few multiply-adds a layer.
_STACK_FROM, _STACK_UP_TO = 5, 1 << 19


def ensemble(critic: Any, count: int, others: Sequence[nn.Module]) -> nn.ModuleList:
    """The user's list of critics, or their one critic followed by copies that start from other weights.

    What the critic shares with `others` is not copied. The rest of a copy's parameters are shuffled,
    which keeps whatever scale they were initialised to.
    """
    if isinstance(critic, list | tuple | nn.ModuleList):
        if len(critic) != count:
            raise ValueError(f"{len(critic)} critics were given, where num_qvalue_nets={count}.")
        return nn.ModuleList(critic)
    if count < 1:
        raise ValueError(f"num_qvalue_nets must be at least 1, not {count}.")
    shared = {id(part): part for other in others for part in (*other.modules(), *other.parameters())}
    copies = nn.ModuleList(copy_of(critic, dict(shared)) for _ in range(count - 1))
    with torch.no_grad():
        for parameter in copies.parameters():
            if id(parameter) not in shared and parameter.requires_grad:
                order = torch.randperm(parameter.numel()).to(parameter.device)
                parameter.copy_(parameter.flatten()[order].view_as(parameter))
    return nn.ModuleList([critic, *copies])


def _modules_in(steps: Sequence[Step]) -> list[nn.Module]:
    roots = [step.function if isinstance(step, Call) else step.module for step in steps]
    return list(nn.ModuleList(root for root in roots if isinstance(root, nn.Module)).modules())[1:]


def parameter_owners(steps: Sequence[Step]) -> list[nn.Module]:
    """The modules within the steps that hold parameters themselves."""
    return [module for module in _modules_in(steps) if module._parameters]


def _shared(first: Sequence[Step], second: Sequence[Step]) -> int:
    return len(split_trunk(first, second)[0])


def _detached(values: Leaves) -> Leaves:
    return {key: v.detach() if isinstance(v, Tensor) and v.requires_grad else v for key, v in values.items()}


class Critics:
    """Each network is cut in two. The first parts do not read the action: `encode` runs them, and any steps that
    several of them start with only once. The critics' second parts are run by `values`, for any number of actions.

    `encode` gives a dictionary for the actor, one for each critic, and one for each of `others`, which are run whole.
    With `separate`, only the actor's losses train what it shares.

    A critic may read features that only the actor computes. It is given those in the batch if there are any, and
    else the actor's, as constants. But the actor's own loss goes through the actor's features, as through its action.
    """

    def __init__(
        self,
        actor: Any,
        critics: Sequence[Any],
        action: Key,
        value: Key,
        separate: bool = False,
        others: Sequence[Any] = (),
    ) -> None:
        self.action, self.value, self.separate = action, value, separate
        acting = [] if actor is None else flatten(actor)
        starts: list[list[Step]] = []
        self.heads: list[list[Step]] = []
        borrowed = [borrowed_from(acting, network, [action, value]) for network in (*critics, *others)]
        self._borrowed = [keys for keys, _ in borrowed]
        self._features = list(dict.fromkeys(key for keys in self._borrowed for key in keys))
        for steps, features in zip(map(flatten, critics), self._borrowed, strict=False):
            cut, late = _shared(acting, steps), {action, *features}
            while cut < len(steps) - 1 and isinstance(step := steps[cut], Call) and late.isdisjoint(step.inputs):
                cut += 1
            starts.append(steps[:cut])
            self.heads.append(steps[cut:])
        starts += map(flatten, others)
        self._lending = max((steps for _, steps in borrowed), key=len)
        trunk = max(_shared(acting, steps) for steps in starts)
        if all(isinstance(step, Call) for step in self._lending):  # Any other may be the one that draws the action.
            trunk = max(trunk, len(self._lending))
        self._lending_past_trunk = self._lending[trunk:]
        self.actor, starts = acting[trunk:], [acting[:trunk], *starts]
        # For each first part: an earlier one, how many of its steps are the same, and the steps that remain.
        self._plan: list[tuple[int, int, list[Step]]] = []
        for i, steps in enumerate(starts):
            lengths = [_shared(earlier, steps) for earlier in starts[:i]] or [0]
            self._plan.append((lengths.index(max(lengths)), max(lengths), steps[max(lengths) :]))
        self._owners = [parameter_owners(head) for head in self.heads]
        self._inputs = [inputs_of(head) for head in self.heads]
        self._stackable = self._alike(starts[1 : len(self.heads) + 1])
        weights = [p for owner in self._owners[0] for p in owner.parameters()] if self._stackable else []
        self._largest = max((weight.numel() for weight in weights), default=0)
        self._layers = [layer for head in self.heads for layer in _modules_in(head)]
        own = [step for steps in (*self.heads, *(steps for _, _, steps in self._plan[1:])) for step in steps]
        if separate and not set(parameter_owners(own)).isdisjoint(parameter_owners(acting)):
            raise ValueError(
                "separate_losses needs the shared parameters to be in modules that both the actor and "
                "the critics start with."
            )

    def _alike(self, starts: list[list[Step]]) -> list[MLP]:
        """The critics' MLPs, if the critics differ only in the weights of those."""
        calls = [head[0] for head in self.heads if len(head) == 1 and isinstance(head[0], Call)]
        networks = [call.function for call in calls if type(call.function) is MLP]
        if len(networks) < max(len(self.heads), 2):
            return []
        forms = [(s, c.inputs, c.outputs, _layout(n)) for s, c, n in zip(starts, calls, networks, strict=True)]
        same = all(form == forms[0] for form in forms)
        return networks if same and calls[0].outputs == (self.value,) and _layout(networks[0]) else []

    def _stacks(self, action: Tensor) -> bool:
        if not self._stackable or (action.is_cpu and not is_compiling()) or any(map(has_hooks, self._layers)):
            return False
        small = len(self.heads) >= _STACK_FROM and math.prod(action.shape[:-1]) * self._largest <= _STACK_UP_TO
        return small or not action.is_cpu

    def encode(self, values: Leaves, batch: Batch) -> list[Leaves]:
        # A stored action or value must not pass for a network's.
        given = {key: value for key, value in values.items() if key != self.action and key != self.value}
        trails: list[list[Leaves]] = []
        for source, shared, steps in self._plan:
            trail = trails[source][: shared + 1] if shared else [given]
            if self.separate and shared and source == 0:
                trail[-1] = _detached(trail[-1])
            if trails and (features := self._borrowed[len(trails) - 1]):
                lent = {key: given.get(key, trails[0][-1][key]) for key in features}
                trail[-1] = {**trail[-1], **_detached(lent)}
            for step in steps:
                trail.append(run([step], dict(trail[-1]), batch))
            if not trails and self._lending_past_trunk:
                trail.append({**trail[-1], **self._lend(self._lending_past_trunk, trail[-1], batch)})
            trails.append(trail)
        return [trail[-1] for trail in trails]

    def _lend(self, steps: list[Step], values: Leaves, batch: Batch) -> Leaves:
        with set_interaction_type(InteractionType.DETERMINISTIC):
            written = run(steps, dict(values), batch)
        return {key: written[key] for key in self._features}

    def with_features(self, values: Leaves, batch: Batch) -> Leaves:
        """`values` with the actor's features that they lack, for a network that is run apart from `encode`."""
        if all(key in values for key in self._features):
            return values
        return {**self._lend(self._lending, values, batch), **values}

    def _inputs_for(self, member: int, encoded: list[Leaves], action: Tensor, frozen: bool) -> Leaves:
        if not frozen:
            return {**encoded[member + 1], self.action: action}
        features = {key: encoded[0][key] for key in self._borrowed[member]}
        return {**_detached(encoded[member + 1]), **features, self.action: action}

    def values(
        self,
        encoded: list[Leaves],
        action: Tensor,
        batch: Batch,
        members: Sequence[int] | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """Q(s, a) by each critic, [critics, *samples]. If `frozen`, only the actor's outputs get a gradient."""
        if members is None and self._stacks(action):
            found = self._together(self._inputs_for(0, encoded, action, frozen), frozen)
        else:
            found = self._one_by_one(
                range(len(self.heads)) if members is None else members, encoded, action, batch, frozen
            )
        return found.squeeze(-1) if found.ndim > len(batch.size) + 1 else found

    def values_of_some(self, encoded: list[Leaves], action: Tensor, batch: Batch, chosen: Tensor) -> Tensor:
        """Q(s, a) by the critics whose numbers are in `chosen`, which a graph cannot read."""
        if runs_eagerly() and action.is_cpu:
            return self.values(encoded, action, batch, chosen.tolist())
        if not self._stackable or any(map(has_hooks, self._layers)):
            return self.values(encoded, action, batch).index_select(0, chosen)
        found = self._together(self._inputs_for(0, encoded, action, False), False, chosen)
        return found.squeeze(-1) if found.ndim > len(batch.size) + 1 else found

    def _together(self, values: Leaves, frozen: bool, chosen: Tensor | None = None) -> Tensor:
        inputs = self.heads[0][0].inputs  # type: ignore[union-attr]
        for key in inputs:
            if key not in values:
                raise missing_key(key, values, "The critic")
        return _run_stacked(self._stackable, torch.cat([values[key] for key in inputs], -1), frozen, chosen)

    def _one_by_one(
        self, members: Sequence[int], encoded: list[Leaves], action: Tensor, batch: Batch, frozen: bool
    ) -> Tensor:
        found = []
        for i in members:
            values = self._inputs_for(i, encoded, action, frozen)
            if frozen and torch.is_grad_enabled():
                _run_frozen(self.heads[i], self._owners[i], values, batch)
            else:
                run(self.heads[i], values, batch)
            if self.value not in values:
                raise missing_key(self.value, values, "The loss")
            found.append(values[self.value])
        return found[0].unsqueeze(0) if len(found) == 1 else torch.stack(found)

    def values_of_many(self, encoded: list[Leaves], actions: Tensor, batch: Batch) -> Tensor:
        """For `actions` of [draws, *samples, ...], values of [critics, draws, *samples], in one pass of each critic."""
        draws, repeated = len(actions), encoded[:1]
        for values, inputs in zip(encoded[1:], self._inputs, strict=False):
            read = [key for key in values if inputs is None or key in inputs or key[0] in inputs]
            repeated.append({key: torch.cat([values[key]] * draws) for key in read})
        larger = Batch((draws * batch.size[0], *batch.size[1:]), batch.groups)
        return self.values(repeated, actions.flatten(0, 1), larger).unflatten(1, (draws, -1))


def _layout(network: MLP) -> list[type | torch.Size] | None:
    """The weights' shapes and the activations between them, if the network has nothing else."""
    plain = all(type(x) in (nn.Tanh, nn.ReLU) or (type(x) is nn.Linear and x.bias is not None) for x in network)
    if not plain or isinstance(network.out_features, Sequence):
        return None
    return [layer.weight.shape if isinstance(layer, nn.Linear) else type(layer) for layer in network]


def _run_stacked(networks: Sequence[MLP], x: Tensor, frozen: bool, chosen: Tensor | None) -> Tensor:
    """[networks, *batch, outputs] by batched products. If `frozen`, the parameters get no gradient."""
    h = x.reshape(-1, x.shape[-1]).expand(len(networks if chosen is None else chosen), -1, -1)
    for layers in zip(*networks, strict=True):
        if type(layers[0]) is nn.Linear:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
                weight, bias = (torch.stack([getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
            if chosen is not None:
                weight, bias = weight.index_select(0, chosen), bias.index_select(0, chosen)
            h = torch.baddbmm(bias.unsqueeze(1), h, weight.mT)
        else:
            h = apply_layer(layers[0], h)
    return h.unflatten(1, x.shape[:-1])


def _run_frozen(steps: list[Step], owners: list[nn.Module], values: Leaves, batch: Batch) -> None:
    """Run with detached parameters, as `torch.func.functional_call` would at several times the cost."""
    held: list[Any] = [(owner._parameters, name, p) for owner in owners for name, p in owner._parameters.items()]
    try:
        for parameters, name, parameter in held:
            parameters[name] = None if parameter is None else parameter.detach()
        run(steps, values, batch)
    finally:
        for parameters, name, parameter in held:
            parameters[name] = parameter
