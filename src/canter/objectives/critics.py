"""Running an actor and several critics so that no network sees the same input twice."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy

from canter.data.keys import Key, Leaves, path_of
from canter.graphs.tracing import has_hooks, runs_eagerly
from canter.modules.compiled_tanh import apply_layer
from canter.modules.mlp import MLP
from canter.modules.program import (
    BatchShape,
    Call,
    Step,
    borrowed_from,
    flatten,
    inputs_of,
    networks_of,
    run,
    shared_steps,
)
from canter.objectives.keyed import detached, fetch
from canter.objectives.parameters import parameter_owners, run_frozen
from canter.objectives.targets import copy_of

Networks: TypeAlias = TensorDictModuleBase | Sequence[TensorDictModuleBase]
# A GPU gains from every launch saved. Compiled CPU code gains only for many critics with few multiply-adds a layer.
_STACK_FROM, _STACK_UP_TO = 5, 1 << 19


def ensemble(critic: Networks, count: int, others: Sequence[nn.Module]) -> nn.ModuleList:
    """The user's list of critics, or their one critic followed by copies that start from other weights.

    What the critic shares with `others` is not copied. The rest of a copy's parameters are shuffled,
    which keeps whatever scale they were initialised to.
    """
    if isinstance(critic, Sequence | nn.ModuleList):
        if len(critic) != count:
            raise ValueError(f"{len(critic)} critics were given, where num_qvalue_nets={count}.")
        return nn.ModuleList(critic)
    if count < 1:
        raise ValueError(f"num_qvalue_nets must be at least 1, not {count}.")
    shared: dict[int, object] = {id(part): part for other in others for part in (*other.modules(), *other.parameters())}
    copies = nn.ModuleList(copy_of(critic, dict(shared)) for _ in range(count - 1))
    with torch.no_grad():
        for parameter in copies.parameters():
            if id(parameter) not in shared and parameter.requires_grad and not is_lazy(parameter):
                order = torch.randperm(parameter.numel()).to(parameter.device)
                parameter.copy_(parameter.flatten()[order].view_as(parameter))
    return nn.ModuleList([critic, *copies])


class Encoded(NamedTuple):
    """A batch of states, as far as each network gets without an action."""

    actor: Leaves
    critics: list[Leaves]  # And after them, the other networks' outputs.
    batch: BatchShape


class Critics:
    """Each network is cut in two. The first parts do not read the action: `encode` runs them, and any steps that
    several of them start with only once. The critics' second parts are run by `values`, for any number of actions.

    The `critics` read the key `action` and write `value`. `encode` runs `others` whole. With `separate`, only the
    losses of `actor` train what it shares. Values are [critics, *batch], for a batch of any dimensions, such as
    [envs, time]. Critics of quantiles or atoms give [critics, *batch, atoms], and with `wide` even for one atom.

    A critic may read features that only the actor computes. It is given those in the batch if there are any, and
    else the actor's, as constants. But the actor's own loss goes through the actor's features, as through its action.
    """

    def __init__(
        self,
        actor: TensorDictModuleBase | None,
        critics: Sequence[TensorDictModuleBase],
        action: Key,
        value: Key,
        separate: bool = False,
        others: Sequence[TensorDictModuleBase] = (),
        wide: bool = False,
    ) -> None:
        self.action, self.value, self.separate, self.wide = action, value, separate, wide
        acting = [] if actor is None else flatten(actor)
        starts: list[list[Step]] = []
        self.heads: list[list[Step]] = []
        borrowed = [borrowed_from(acting, network, [action, value]) for network in (*critics, *others)]
        self._borrowed = [keys for keys, _ in borrowed]
        self._features = list(dict.fromkeys(key for keys in self._borrowed for key in keys))
        for steps, features in zip(map(flatten, critics), self._borrowed, strict=False):
            cut, late = shared_steps(acting, steps), {action, *features}
            while cut < len(steps) - 1 and isinstance(step := steps[cut], Call) and late.isdisjoint(step.inputs):
                cut += 1
            starts.append(steps[:cut])
            self.heads.append(steps[cut:])
        starts += map(flatten, others)
        self._lending = max((steps for _, steps in borrowed), key=len)
        trunk = max(shared_steps(acting, steps) for steps in starts)
        if all(isinstance(step, Call) for step in self._lending):  # Any other may be the one that draws the action.
            trunk = max(trunk, len(self._lending))
        self._lending_past_trunk = self._lending[trunk:]
        self.actor, starts = acting[trunk:], [acting[:trunk], *starts]
        # For each first part: an earlier one, how many of its steps are the same, and the steps that remain.
        self._plan: list[tuple[int, int, list[Step]]] = []
        for i, steps in enumerate(starts):
            lengths = [shared_steps(earlier, steps) for earlier in starts[:i]] or [0]
            self._plan.append((lengths.index(max(lengths)), max(lengths), steps[max(lengths) :]))
        self._owners = [parameter_owners(head) for head in self.heads]
        self._inputs = [inputs_of(head) for head in self.heads]
        self._stackable, self._stacked_inputs = self._alike(starts[1 : len(self.heads) + 1])
        weights = [p for owner in self._owners[0] for p in owner.parameters()] if self._stackable else []
        self._largest = max((weight.numel() for weight in weights), default=0)
        self._layers = [layer for head in self.heads for layer in list(networks_of(head).modules())[1:]]
        own = [step for steps in (*self.heads, *(steps for _, _, steps in self._plan[1:])) for step in steps]
        if separate and not set(parameter_owners(own)).isdisjoint(parameter_owners(acting)):
            raise ValueError(
                "separate_losses needs the shared parameters to be in modules that both the actor and "
                "the critics start with."
            )

    def _alike(self, starts: list[list[Step]]) -> tuple[list[MLP], tuple[Key, ...]]:
        """The critics' MLPs and their inputs, if the critics differ only in the weights of those."""
        calls = [head[0] for head in self.heads if len(head) == 1 and isinstance(head[0], Call)]
        networks = [call.function for call in calls if type(call.function) is MLP]
        if len(networks) < max(len(self.heads), 2):
            return [], ()
        forms = [(s, c.inputs, c.outputs, _layout(n)) for s, c, n in zip(starts, calls, networks, strict=True)]
        same = all(form == forms[0] for form in forms)
        return networks if same and calls[0].outputs == (self.value,) and _layout(networks[0]) else [], calls[0].inputs

    def stacks(self, action: Tensor) -> bool:
        """Whether `values` runs the critics as one, by batched products."""
        if (action.is_cpu and not is_compiling()) or not self._can_stack():
            return False
        small = len(self.heads) >= _STACK_FROM and math.prod(action.shape[:-1]) * self._largest <= _STACK_UP_TO
        return small or not action.is_cpu

    def _can_stack(self) -> bool:
        return len(self._stackable) > 0 and not any(map(has_hooks, self._layers))

    def encode(self, values: Leaves, batch: BatchShape) -> Encoded:
        # A stored action or value must not pass for a network's.
        given = {key: value for key, value in values.items() if key != self.action and key != self.value}
        trails: list[list[Leaves]] = []
        for source, shared, steps in self._plan:
            trail = trails[source][: shared + 1] if shared else [given]
            if self.separate and shared and source == 0:
                trail[-1] = detached(trail[-1])
            if trails and (features := self._borrowed[len(trails) - 1]):
                lent = {key: given.get(key, trails[0][-1][key]) for key in features}
                trail[-1] = {**trail[-1], **detached(lent)}
            for step in steps:
                trail.append(run([step], dict(trail[-1]), batch))
            if not trails and self._lending_past_trunk:
                trail.append({**trail[-1], **self._lend(self._lending_past_trunk, trail[-1], batch)})
            trails.append(trail)
        return Encoded(trails[0][-1], [trail[-1] for trail in trails[1:]], batch)

    def _lend(self, steps: list[Step], values: Leaves, batch: BatchShape) -> Leaves:
        with set_interaction_type(InteractionType.DETERMINISTIC):
            written = run(steps, dict(values), batch)
        return {key: written[key] for key in self._features}

    def with_features(self, values: Leaves, batch: BatchShape) -> Leaves:
        """`values` with the actor's features that they lack, for a network that is run apart from `encode`."""
        if all(key in values for key in self._features):
            return values
        return {**self._lend(self._lending, values, batch), **values}

    def values(
        self, state: Encoded, action: Tensor, members: Sequence[int] | None = None, frozen: bool = False
    ) -> Tensor:
        """Q(s, a) by each critic, or by `members`. If `frozen`, only the actor's outputs get a gradient."""
        if members is None and self.stacks(action):
            return self._together(state, action, frozen)
        numbers = range(len(self.heads)) if members is None else members
        found = [self._value(i, state, action, frozen) for i in numbers]
        return self._shaped(found[0].unsqueeze(0) if len(found) == 1 else torch.stack(found), state.batch)

    def values_of_some(self, state: Encoded, action: Tensor, chosen: Tensor) -> Tensor:
        """Q(s, a) by the critics whose numbers are in `chosen`, which a graph cannot read."""
        if runs_eagerly() and action.is_cpu:
            return self.values(state, action, chosen.tolist())
        if self._can_stack():
            return self._together(state, action, False, chosen)
        return self.values(state, action).index_select(0, chosen)

    def values_of_many(self, state: Encoded, actions: Tensor) -> Tensor:
        """For `actions` of [draws, *batch, ...], values with draws after the critics, in one pass of each critic."""
        draws, repeated, size = len(actions), [], state.batch.size
        for values, inputs in zip(state.critics, self._inputs, strict=False):
            read = [key for key in values if inputs is None or key in inputs or path_of(key)[0] in inputs]
            repeated.append({key: torch.cat([values[key]] * draws) for key in read})
        larger = Encoded(state.actor, repeated, BatchShape((draws * size[0], *size[1:]), state.batch.groups))
        return self.values(larger, actions.flatten(0, 1)).unflatten(1, (draws, -1))

    def _shaped(self, found: Tensor, batch: BatchShape) -> Tensor:
        return found.squeeze(-1) if not self.wide and found.ndim > len(batch.size) + 1 else found

    def _inputs_for(self, member: int, state: Encoded, action: Tensor, frozen: bool) -> Leaves:
        if not frozen:
            return {**state.critics[member], self.action: action}
        features = {key: state.actor[key] for key in self._borrowed[member]}
        return {**detached(state.critics[member]), **features, self.action: action}

    def _value(self, member: int, state: Encoded, action: Tensor, frozen: bool) -> Tensor:
        values = self._inputs_for(member, state, action, frozen)
        if frozen and torch.is_grad_enabled():
            run_frozen(self.heads[member], self._owners[member], values, state.batch)
        else:
            run(self.heads[member], values, state.batch)
        return fetch(values, self.value, "The loss")

    def _together(self, state: Encoded, action: Tensor, frozen: bool, chosen: Tensor | None = None) -> Tensor:
        values = self._inputs_for(0, state, action, frozen)
        x = torch.cat([fetch(values, key, "The critic") for key in self._stacked_inputs], -1)
        return self._shaped(_run_stacked(self._stackable, x, frozen, chosen), state.batch)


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
