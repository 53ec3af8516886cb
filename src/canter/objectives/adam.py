"""Gradient clipping and Adam, as a handful of operations over all the parameters."""

import copy
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from canter.graphs.cpu import Replayed, may_replay
from canter.graphs.tracing import runs_eagerly

T = TypeVar("T")
Options = dict[str, Any]  # A group's parameters and settings, with whatever schedulers and users add to them.
StateDict = dict[str, Any]
_Clip = Callable[[list[list[Tensor]], float | None], tuple[Tensor, list[Sequence[Tensor]]]]

_WARMUP = 16  # Steps before the CPU replays them as a graph.
_MOST_REPLAYED = 1 << 20  # Weights. For more, the arithmetic sets the time, and a graph would only take memory.
_MOMENTS = ("exp_avg", "exp_avg_sq")
# Without torch's wrappers, whose first call spends over a second importing Dynamo.
_add_param_group, _state_dict = inspect.unwrap(Optimizer.add_param_group), inspect.unwrap(Optimizer.state_dict)


class _Group(Options):
    """A parameter group that mirrors its "lr" in tensors, where a captured graph can see it change."""

    in_tensors = ("lr",)

    def __init__(self, options: Options) -> None:
        super().__init__(options, lr=float(options["lr"]))
        self.rates: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            value = float(value)
            for rate in self.rates.values():
                rate.fill_(value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **options: object) -> None:
        for key, value in dict(*args, **options).items():
            self[key] = value

    def __ior__(self, options: Options) -> "_Group":  # type: ignore[misc,override]
        self.update(options)
        return self

    def __reduce__(self) -> tuple[type[Options], tuple[Options]]:
        return dict, (dict(self),)


class _Bucket(NamedTuple):
    """The parameters that one call of the fused kernel steps: those of one group, device and dtype."""

    group: _Group
    params: list[Tensor]
    grads: list[Tensor]


def _in_every_group(name: str) -> property:
    def set_all(optimizer: Optimizer, value: object) -> None:
        for group in vars(optimizer)["param_groups"]:
            group[name] = value

    return property(lambda optimizer: vars(optimizer)["param_groups"][0][name], set_all)


class FlatAdam(Optimizer):
    """What `clip_grad_norm_` over all groups, followed by `torch.optim.AdamW`, gives. `.grad` is left unclipped.

    `params` holds parameters or groups, as for any torch optimiser. Setting `lr`, `betas`, `eps` or `weight_decay`
    sets every group's, and reading one gives the first group's. A change of learning rate reaches captured steps too.
    `max_grad_norm` is the norm to clip to, if any, and the decay is decoupled.
    """

    # Is given the gradients before each step, and returns those to step by, such as the mean over several processes.
    reduce_gradients: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]] | None = None
    lr, betas, eps, weight_decay = map(_in_every_group, ("lr", "betas", "eps", "weight_decay"))

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Options],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm must not be negative, but is {max_grad_norm}.")
        self.max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        self._compiled_clip: _Clip | None = None
        # With the last key, `torch.optim.Adam` decays as this does when it loads the state dict.
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decoupled_weight_decay": True}
        super().__init__(params, defaults)
        if not self.params:
            raise ValueError("FlatAdam was given no parameter that requires gradients.")

    def add_param_group(self, param_group: Options) -> None:
        """Train one more `param_group`, with its own "lr", "betas", "eps" and "weight_decay" where it has them."""
        options = {**self.defaults, **param_group}
        _check_options(options)
        if not isinstance(options["params"], Tensor | set):  # A tied weight is stepped once.
            entries = options["params"]
            options["params"] = list({id(x[1] if isinstance(x, tuple) else x): x for x in entries}.values())
        group = _Group(options)
        _add_param_group(self, group)
        try:
            for param in group["params"]:
                if param.requires_grad:  # Now, since a graph that recorded this would clear the state on each replay.
                    self._fit(group, param)
        except ValueError:
            for param in self._groups.pop()["params"]:
                self.state.pop(param, None)
            raise

    @property
    def _groups(self) -> list[_Group]:
        """`param_groups`, under a name that Dynamo does not know. Under that one it fails on a subclass of dict."""
        return self.__dict__["param_groups"]

    @property
    def params(self) -> list[Tensor]:
        """The parameters that require gradients at present."""
        return [param for param in self._all_params() if param.requires_grad]

    def _all_params(self) -> list[Tensor]:
        return [param for group in self._groups for param in group["params"]]

    def take_rate(self, rate: Tensor) -> None:
        """Step at the learning rate in the tensor `rate`, without reading it on the host, until `lr` is set again."""
        for group in self._groups:
            for held in group.rates.values():
                held.copy_(rate)

    def compile(self) -> None:
        """Fuse the clipping with `torch.compile`, off the CPU. The rest of a step is one kernel already."""
        self._compiled_clip = torch.compile(_clip, dynamic=False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or without `set_to_none` fill them with zeros."""
        for param in self._all_params():
            if param.grad is not None:
                param.grad = None if set_to_none else param.grad.detach().zero_()

    def minimize(self, *losses: Tensor) -> float | Tensor:
        """A step down the sum of scalar `losses`. No `.grad` is read or written. Returns the norm, as `step` does."""
        for loss in losses:
            if loss.ndim:
                raise ValueError(f"A loss must be a scalar, but one has shape {list(loss.shape)}.")
        live = [loss for loss in losses if loss.requires_grad]
        if not live:
            raise ValueError("No loss depends on a tensor that requires gradients.")
        params = self._all_params()
        wanted = [param for param in params if param.requires_grad]
        found = iter(torch.autograd.grad(live, wanted, allow_unused=True) if wanted else ())
        grads = [next(found) if param.requires_grad else None for param in params]
        if all(grad is None for grad in grads):
            raise ValueError(
                "The loss reaches none of this optimiser's parameters. If they were replaced, as by "
                "load_state_dict(assign=True), build a new optimiser."
            )
        self._opt_called = True  # Schedulers warn unless they see that a step came before their own.
        return self._with_hooks(lambda _: self._step(grads))(self)

    def step(self, closure: Callable[[], float | Tensor] | None = None) -> float | Tensor:  # type: ignore[override]
        """Step the parameters that have a gradient. Returns the gradients' norm before clipping.

        A `closure` is called first, to compute the gradients, and its loss is returned instead, as in torch.
        """
        return self._with_hooks(FlatAdam._step_on_grads)(self, closure=closure)

    def _step_on_grads(self, closure: Callable[[], float | Tensor] | None = None) -> float | Tensor:
        if closure is None:
            return self._step([param.grad for param in self._all_params()])
        with torch.enable_grad():
            loss = closure()
        self._step_on_grads()
        return loss

    def _patch_step_function(self) -> None:
        """torch would wrap every step in the profiler's operations, for a graph to record. See `_with_hooks`."""

    def _with_hooks(self, step: Callable[..., T]) -> Callable[..., T]:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        hooked = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        return self.profile_hook_step(step) if hooked else step

    def _step(self, grads: Sequence[Tensor | None]) -> float | Tensor:
        grads = grads if self.reduce_gradients is None else self.reduce_gradients(grads)
        moving = self._prepare(grads)
        if not moving:
            norm = self._all_params()[0].new_zeros(())
        else:
            small = may_replay() and all(p.is_cpu for p in moving) and sum(map(Tensor.numel, moving)) <= _MOST_REPLAYED
            norm = self._replayed(grads) if small else self._update(grads)
            if not torch.compiler.is_compiling():  # The kernel does not tell autograd that saved values are stale.
                torch.autograd.graph.increment_version(moving)
        return float(norm) if norm.is_cpu and norm.dtype is torch.float32 and runs_eagerly() else norm

    @functools.cached_property
    def _replayed(self) -> Replayed[Tensor]:
        return Replayed(functools.partial(FlatAdam._update, weakref.proxy(self)), _WARMUP, quiet=True)

    def _prepare(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """Fit the state to parameters that were unfrozen, moved or cast. Returns those that have a gradient."""
        moving, remaining = [], iter(grads)
        for i, group in enumerate(self._groups):
            if not isinstance(group, _Group):  # Unpickled, or put there by the user.
                self._groups[i] = group = _Group(group)
            for param in group["params"]:
                if next(remaining) is not None:
                    self._fit(group, param)
                    moving.append(param)
        return moving

    def _fit(self, group: _Group, param: Tensor) -> None:
        """Give the parameter a step count, moments and a learning rate on its device, unless it has them."""
        kind, state = (param.device, param.dtype), self.state.get(param)
        if state and state["exp_avg"].shape != param.shape:
            raise RuntimeError(
                f"A parameter of shape {list(state['exp_avg'].shape)} now has shape {list(param.shape)}. "
                "Build a new optimiser."
            )
        fits = state and (state["exp_avg"].device, state["exp_avg"].dtype) == kind
        if fits and kind in group.rates:
            return
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError("Some parameters have no shape yet. Call each lazy module once first.")
        if not param.is_floating_point():
            raise ValueError(f"FlatAdam trains real floating-point parameters, not {param.dtype}.")
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A parameter was unfrozen, moved or cast. Take a step before capturing one.")
        if kind not in group.rates:
            exact = param.is_cpu and param.dtype is torch.float64  # Other devices' kernels read only float32.
            group.rates[kind] = param.new_full((), group["lr"], dtype=torch.float64 if exact else torch.float32)
        if not fits:
            fresh = {name: torch.zeros_like(param) for name in _MOMENTS}
            self.state[param] = fitted = {"step": param.new_zeros((), dtype=torch.float32), **fresh}
            if state:
                for name, tensor in fitted.items():
                    tensor.copy_(state[name])

    @torch.no_grad()
    def _update(self, grads: Sequence[Tensor | None]) -> Tensor:
        """All the tensor work of a step, after `_prepare`. `grads` has an entry for each parameter of each group."""
        buckets = self._buckets(grads)
        clip = self._compiled_clip if self._compiled_clip and _has_launches(buckets[0].params[0]) else _clip
        norm, clipped = clip([bucket.grads for bucket in buckets], self.max_grad_norm)
        for (group, params, _), scaled in zip(buckets, clipped, strict=True):
            state = [[self.state[param][name] for param in params] for name in ("step", *_MOMENTS)]
            torch._foreach_add_(state[0], 1)
            adamw = _plain_adamw if torch.compiler.is_compiling() else _fused_adamw
            adamw(group, params, scaled, state)
        return norm

    def _buckets(self, grads: Sequence[Tensor | None]) -> list[_Bucket]:
        buckets: dict[tuple[int, torch.device, torch.dtype], _Bucket] = {}
        remaining = iter(grads)
        for i, group in enumerate(self._groups):
            for param in group["params"]:
                if (grad := next(remaining)) is not None:
                    if (key := (i, param.device, param.dtype)) not in buckets:
                        buckets[key] = _Bucket(group, [], [])
                    buckets[key].params.append(param)
                    buckets[key].grads.append(grad.to_dense() if grad.is_sparse else grad)
        return list(buckets.values())

    def state_dict(self) -> StateDict:
        """A copy of the state, laid out as `torch.optim.Adam`'s is."""
        return copy.deepcopy(_state_dict(self))

    def load_state_dict(self, state: StateDict) -> None:
        """Load a `state` of this class, or of torch's Adam or AdamW, into the tensors that graphs have captured."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = dict(state)
            state = hook(self, state) or state
        options, saved = self._read(state) if "param_groups" in state else self._read_lists(state)
        for name in _MOMENTS:
            _check_shapes([entry[name] for entry in saved.values()], saved)
        self._prepare([param if param in saved else None for param in self._all_params()])
        for group, loaded in zip(self._groups, options, strict=False):
            group.update(copy.deepcopy(loaded))
        for param, own in self.state.items():
            for name, tensor in own.items():
                tensor.copy_(torch.as_tensor(saved[param][name]).detach()) if param in saved else tensor.zero_()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read(self, state: StateDict) -> tuple[list[Options], dict[Tensor, Mapping[str, Tensor]]]:
        """Each group's settings, and the state of each parameter that has one."""
        groups = state["param_groups"]
        theirs, own = ([len(group["params"]) for group in each] for each in (groups, self._groups))
        if theirs != own:
            raise ValueError(f"The saved optimiser has groups of {theirs} parameters, but this one has {own}.")
        options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        for each in options:
            _check_options(each)
            each["decoupled_weight_decay"] = True
        pairs = zip(self._all_params(), (i for group in groups for i in group["params"]), strict=True)
        return options, {param: state["state"][i] for param, i in pairs if state["state"].get(i)}

    def _read_lists(self, state: StateDict) -> tuple[list[Options], dict[Tensor, Mapping[str, Tensor]]]:
        """The first release's layout: no settings, and lists over the parameters that required gradients."""
        params, names = self.params, ("step", *_MOMENTS)
        _check_shapes(state["exp_avg"], params)
        return [], {param: {name: state[name][i] for name in names} for i, param in enumerate(params)}

    def __getstate__(self) -> StateDict:
        compiled = self._compiled_clip is not None
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "compiled": compiled}

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        self._compiled_clip = None
        if vars(self).pop("compiled", False):
            self.compile()
        self._prepare([param if self.state.get(param) else None for param in self._all_params()])


def _check_options(options: Options) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not options[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {options[name]}.")
    if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
        raise ValueError(f"betas must be two numbers from 0 to less than 1, not {options['betas']}.")
    for name in ("amsgrad", "maximize", "differentiable", "max_grad_norm"):
        if options.get(name):
            raise ValueError(f"FlatAdam cannot honour {name}={options[name]} in a parameter group.")
    if options["weight_decay"] and not options.get("decoupled_weight_decay", True):
        raise ValueError("FlatAdam's weight_decay is decoupled, as AdamW's is, but this group's is not.")


def _check_shapes(moments: Iterable[Tensor], params: Iterable[Tensor]) -> None:
    theirs, own = ([tuple(tensor.shape) for tensor in each] for each in (moments, params))
    if theirs != own:
        raise ValueError(f"The saved optimiser has parameters of shapes {theirs}, but this one has {own}.")


def _clip(grads: list[list[Tensor]], limit: float | None) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The norm of all the gradients, and the gradients scaled to keep it within the limit. Each list is of one kind."""
    norms = []
    for alike in grads:
        wider = None if alike[0].dtype.itemsize >= 4 else torch.float32  # Half precision would overflow.
        norms.append(torch.stack(torch._foreach_norm(alike, 2, dtype=wider)).to(grads[0][0].device))
    norm = torch.linalg.vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms))
    if limit is None or limit == math.inf:
        return norm, list(grads)
    scale = (limit / (norm + 1e-6)).clamp_max(1)
    return norm, [torch._foreach_mul(alike, scale.to(alike[0].device)) for alike in grads]


def _has_launches(tensor: Tensor) -> bool:
    """Whether each operation on the tensor costs a launch, which compiling would save."""
    return not tensor.is_cpu


def _fused_adamw(group: _Group, params: list[Tensor], grads: Sequence[Tensor], state: list[list[Tensor]]) -> None:
    steps, means, squares = state
    # The kernel walks memory, so whatever is not laid out as the moments are goes through a copy.
    weights, grads = (list(map(_laid_out, tensors, means)) for tensors in (params, grads))
    torch._fused_adamw_(
        weights,
        grads,
        means,
        squares,
        [],
        steps,
        lr=group.rates[params[0].device, params[0].dtype],
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )
    for param, weight in zip(params, weights, strict=True):
        if weight is not param:
            param.copy_(weight)


def _plain_adamw(group: _Group, params: list[Tensor], grads: Sequence[Tensor], state: list[list[Tensor]]) -> None:
    """The same step for `torch.compile`, which cannot trace the fused kernel when its learning rate is a tensor."""
    rate, (beta1, beta2) = group.rates[params[0].device, params[0].dtype], group["betas"]
    for param, grad, step, mean, square in zip(params, grads, *state, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        scale = (square / _unbiased(beta2, step.to(rate.dtype))).sqrt() + group["eps"]
        param.sub_(rate * (group["weight_decay"] * param + mean / _unbiased(beta1, step.to(rate.dtype)) / scale))


def _unbiased(beta: float, step: Tensor) -> Tensor | float:
    """1 - beta^step, without the rounding of subtracting two numbers near 1."""
    return -(step * math.log(beta)).expm1() if beta else 1.0


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    same = (tensor.is_contiguous() and like.is_contiguous()) or tensor.stride() == like.stride()
    return tensor if same and tensor.dtype is like.dtype else torch.empty_like(like).copy_(tensor)
