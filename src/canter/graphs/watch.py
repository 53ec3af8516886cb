"""Noticing, in microseconds, that something a graph was recorded with has since been moved, replaced or changed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter, getitem, is_
from types import SimpleNamespace

from torch import Tensor, nn
from torch.optim import Optimizer

from canter.graphs import effects
from canter.graphs.reach import MODULE_FIELDS, Holder, Link, Reach, is_library_code

_SIMPLE = int, float, str, type(None), Tensor
_gradient_state = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
Container = dict[str, object] | list[object]


class Watch:
    """Each kind of thing is in a list of its own, so that checking all of them takes no Python loop."""

    def __init__(self, tensors: Iterable[Tensor], modules: Iterable[nn.Module], reach: Reach) -> None:
        self._tensors = list(tensors)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._leaves = [tensor for tensor in self._tensors if tensor.requires_grad or isinstance(tensor, nn.Parameter)]
        self._gradient_states = [(tensor.requires_grad, None, None) for tensor in self._leaves]
        self._shaped = [tensor for tensor in self._tensors if tensor.ndim > 1]
        self._strides = list(map(Tensor.stride, self._shaped))
        self._sizes = list(map(Tensor.numel, self._tensors))
        self._empty: list[object] = list(effects.GLOBAL_HOOKS)
        self._containers: list[object] = []
        self._copies: list[object] = []
        self._links: dict[tuple[int, Hashable], Link] = {}
        self._readings: list[tuple[Callable[[], object], object]] = []
        parts = {id(part): part for module in modules for part in module.modules()}
        for part in parts.values():
            self._add_module(part)
        self._add_paths(reach, {*parts, *map(id, self._tensors)})
        self._entries = _columns(list(self._links.values()))
        self._settings = _columns([link for link in reach.settings() if not link.is_changed()])

    def holds(self) -> bool:
        (holders, keys, values), (places, names, settings) = self._entries, self._settings
        try:
            return (
                list(map(Tensor.data_ptr, self._tensors)) == self._addresses
                and all(map(is_, map(getitem, holders, keys), values))
                and self._containers == self._copies
                and not any(self._empty)
                and list(map(Tensor.stride, self._shaped)) == self._strides
                and list(map(Tensor.numel, self._tensors)) == self._sizes
                and self._gradients_hold()
                and (not places or list(map(getitem, places, names)) == settings)
                and (not self._readings or all(read() == value for read, value in self._readings))
            )
        except (LookupError, ValueError, RuntimeError):  # An entry is gone, or is now an array that has no truth value.
            return False

    def _gradients_hold(self) -> bool:
        states = list(map(_gradient_state, self._leaves))
        # A tensor whose hooks were all removed has an empty dict of them.
        return (
            states == self._gradient_states
            or [(a, b or None, c or None) for a, b, c in states] == self._gradient_states
        )

    def _add_entry(self, holder: Holder, key: Hashable, value: object) -> None:
        self._links[id(holder), key] = Link(holder, key, value)

    def _add_container(self, container: Container) -> None:
        self._containers.append(container)
        self._copies.append(dict(container) if isinstance(container, dict) else list(container))
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(value, Tensor):  # Another tensor may compare equal.
                self._add_entry(container, key, value)

    def _add_module(self, module: nn.Module) -> None:
        state, derived = vars(module), effects.derived_weights(module)
        if derived:
            self._add_container(state["_forward_pre_hooks"])
            for name in state.keys() - {*derived}:
                self._add_entry(state, name, state[name])
        else:
            self._add_container(state)
        self._empty += [state[name] for name in effects.MODULE_HOOKS if not state[name]]
        for name, value in state.items():
            value = vars(value) if isinstance(value, SimpleNamespace) else value
            if name in ("_parameters", "_buffers"):
                for key, tensor in value.items():
                    self._add_entry(value, key, tensor)
            elif isinstance(value, dict | list) and value and (name == "_modules" or name not in effects.TORCH_FIELDS):
                self._add_container(value)
        if effects.own_functions(module):  # The user's code may read anything that it can reach.
            deep = [name for name in state.keys() - MODULE_FIELDS if not isinstance(state[name], _SIMPLE)]
            if reading := (read := effects.state_reader(module, deep))():
                self._readings.append((read, reading))

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        for name in ("state", "param_groups"):
            self._add_entry(vars(optimizer), name, getattr(optimizer, name))
        for param, state in optimizer.state.items():
            self._add_entry(optimizer.state, param, state)
            for name, value in state.items():
                self._add_entry(state, name, value)
        self._empty += [hooks for hooks in effects.step_hooks(optimizer) if not hooks]
        # A group may say which of its settings it keeps in tensors, where a graph sees them change.
        self._readings.append((read := partial(_settings, optimizer), read()))

    def _add_paths(self, reach: Reach, used: set[int]) -> None:
        """Watch every link on the way from the function to a tensor, module or optimiser that it used."""
        ends, seen = list(used), set(used)
        for optimizer in reach.optimizers_of(used):
            self._add_optimizer(optimizer)
            ends.append(id(optimizer))
            params = [param for group in optimizer.param_groups for param in group["params"]]
            if idle := [param for param in params if id(param) not in used]:  # A step skips those with no gradient.
                self._readings.append((read := partial(_have_gradients, idle), read()))
        while ends:
            for parent, link in reach.links.get(ends.pop(), ()):
                if link.holder is not None and not link.is_changed():
                    self._add_entry(link.holder, link.key, link.value)
                if parent not in seen:
                    seen.add(parent)
                    ends.append(parent)
                    # One of its methods was called. Which attributes those read is known only of the user's code.
                    if is_library_code(owner := reach.things[parent]):
                        self._add_module(owner) if isinstance(owner, nn.Module) else self._add_rates(owner)

    def _add_rates(self, owner: object) -> None:
        """Such as a target updater's `tau`."""
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, float) and not name.startswith("_"):
                self._add_entry(vars(owner), name, value)


def _columns(links: Sequence[Link]) -> tuple[list[Holder], list[Hashable], list[object]]:
    holders = [link.holder for link in links if link.holder is not None]
    return holders, [link.key for link in links], [link.value for link in links]


def _have_gradients(params: list[Tensor]) -> list[bool]:
    return [param.grad is not None for param in params]


def _settings(optimizer: Optimizer) -> list[object]:
    return [
        getattr(optimizer, "max_grad_norm", None),
        *(
            (key, len(value) if key == "params" else id(value) if isinstance(value, Tensor) else value)
            for group in optimizer.param_groups
            for key, value in group.items()
            if key not in getattr(group, "in_tensors", ())
        ),
    ]
