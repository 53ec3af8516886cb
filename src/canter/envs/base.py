"""The env interface."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from tensordict.utils import expand_as_right

from canter.data.columns import (
    Row,
    blank_like,
    copied,
    filled,
    in_form_of,
    indexable_leaves,
    row_like,
    to_array,
    to_leaf,
    to_row,
    where,
)
from canter.data.keys import Key, Leaves, inside, leaves_of, nest, under
from canter.envs.check import check_env_specs
from canter.envs.mdp import step_mdp
from canter.envs.overrides import route_overrides
from canter.envs.rollout import Policy, Rollout, check_actions, check_choices, join_columns
from canter.envs.seeding import as_seed, derive_seeds
from canter.envs.spec_set import ANEW, UNSEEN, Forms, RowEnv, as_mask, from_row, leading_dims, write_member
from canter.envs.tensor_rollout import TensorRollout, wants_gradients
from canter.modules.guarded import overrides

EnvT = TypeVar("EnvT", bound="EnvBase")
EnvMaker = Callable[..., "EnvBase"]
Keywords = Mapping[str, object]
_CHUNK = 1024  # Steps allocated at a time for a rollout that may stop early.
_OTHER_FLAGS = ("terminated", "truncated")


class EnvBase(RowEnv):
    """An env. Subclass it, set the specs, and write `_reset`, `_step` and `_set_seed`.

    `_step` returns what goes under "next". Flags that it leaves out follow from the others.
    When only some rows are reset, `_reset` finds their mask under "_reset", and its other rows are ignored.
    Rollouts and collectors also call an override of `step`, `reset` or `rand_action`, at some cost in speed.
    An env with `batch_locked = False` takes its batch size from the TensorDict that it is given.

    On a device other than the CPU, its data stays there. One flag a step is then read on the host, to see whether an
    episode has ended, unless the class sets `resets_by_mask`: `_reset` is then called at every step, and must leave
    the rows outside "_reset" alone. With `capturable` too, it keeps to the rules of `canter.modules.capture`.
    """

    batch_locked = True
    is_closed = False
    _transformed: ClassVar[Callable[..., "EnvBase"]]  # `TransformedEnv`, which is defined further on.
    _wrapped: dict[Key, tuple[object, NonTensorData]] = {}
    _reset_keywords: Keywords = {}  # Those of the reset under way.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in route_overrides(lambda name: overrides(cls, name)).items():
            setattr(cls, name, method)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("step", "reset") and callable(value):
            vars(self).update({key: partial(method, self) for key, method in route_overrides(name.__eq__).items()})

    @property
    def _own_rand_action(self) -> Callable[[TensorDict], TensorDict] | None:
        return self.rand_action if overrides(type(self), "rand_action") or "rand_action" in vars(self) else None

    @property
    def takes_tensors(self) -> bool:
        return self.row_layout.is_numeric

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define _reset.")

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define _step.")

    def _set_seed(self, seed: int | None) -> object:
        raise NotImplementedError(f"{type(self).__name__} must define _set_seed.")

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        """Start new episodes: everywhere, or where the "_reset" entry of `tensordict` is True. It writes into that.

        `kwargs` go to `_reset`, through any transforms. Gymnasium and PettingZoo envs take `seed` and `options`.
        """
        if tensordict is None:
            return self._nest(self._reset_leaves(None, self.batch_size, kwargs), self.batch_size)
        size = self._batch_size_of(tensordict)
        leaves = leaves_of(tensordict)
        mask = leaves.pop("_reset", None)
        fresh = self._reset_leaves(tensordict.copy(), size, kwargs)
        if mask is not None and not mask.all():
            rows, olds = mask.bool().reshape(size), _own(leaves)
            for key, new in _own(fresh).items():
                fresh[key] = to_leaf(where(in_form_of(new, rows), new, in_form_of(new, olds.get(key, blank_like(new)))))
        target = tensordict.copy() if tensordict.is_locked else tensordict
        return target.exclude("_reset", inplace=True).update(self._nest(fresh, size))

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take the action in `tensordict`, and write the outcome into it under "next"."""
        size = self._batch_size_of(tensordict)
        leaves, layout = leaves_of(tensordict), self.row_layout
        check_actions(leaves, layout.actions, leading_dims(self, size))
        check_choices(leaves, layout.choices)
        output = self._step(tensordict.exclude("next"))
        following = self._nest(self._completed(output, "_step", size, layout.after_step), size)
        if (written := tensordict.get("next", None)) is not None:
            # The policy has the last word on the state, unless "next" is what an earlier step left.
            state = () if ("next", "done") in leaves else layout.state_keys
            fed_back = [key for key in state if written.get(key, None) is not None]
            following = written.copy().update(following.exclude(*fed_back))
        return tensordict.set("next", following)

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`step_mdp` on `tensordict`, with this env's keys."""
        return step_mdp(
            tensordict, reward_keys=self.reward_keys, done_keys=self.done_keys, action_keys=self.action_keys
        )

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """`tensordict` after a `step`, and the TensorDict to act on next, in which finished rows have been reset."""
        fed_back = inside(leaves_of(tensordict), "next")
        following = self.step_mdp(tensordict := self.step(tensordict))
        if self._unrecorded:
            tensordict.exclude(*self._unrecorded, inplace=True)
        ended = following["done"].reshape(*following.batch_size, -1).any(-1)
        if not ended.any():
            return tensordict, following
        for key in fed_back:
            if isinstance(value := following.get(key, None), torch.Tensor):
                following.set(key, value.masked_fill(expand_as_right(ended, value), 0))
        return tensordict, self.reset(following.set("_reset", ended[..., None]))

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a random action into `tensordict`, or into a new one."""
        data = self._nest({}, self.batch_size) if tensordict is None else tensordict
        return Rollout(self, batch_size=self._batch_size_of(data)).random_policy(data)

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """`step` with a random action, written into `tensordict` or into a new one."""
        return self.step(self.rand_action(tensordict))

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        callback: Callable[["EnvBase", TensorDictBase], object] | None = None,
        *,
        auto_reset: bool = True,
        auto_cast_to_device: bool = True,
        break_when_any_done: bool = True,
        tensordict: TensorDictBase | None = None,
        return_contiguous: bool = False,
        trust_policy: bool = False,
    ) -> TensorDict:
        """Run `policy`, or act at random, for up to `max_steps`, and return the steps with batch shape [*envs, time].

        Without `break_when_any_done`, rows that finish are reset on their own. Without `auto_reset`, the rollout
        carries on from `tensordict`. `callback` sees the env and where each step led. An env that is written in
        torch passes gradients, unless they are switched off. If what it returns has none, nothing in the result has.
        The policy is always given its inputs on its own device, so `auto_cast_to_device` makes no difference. With
        `trust_policy`, even a plain module is given TensorDicts. The result is contiguous whenever the members of a
        batch have the same keys, and else a lazy stack, which `return_contiguous` refuses.
        """
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        if tensordict is None and not auto_reset:
            raise ValueError("auto_reset=False needs the tensordict to carry on from.")
        size = self.batch_size if tensordict is None else self._batch_size_of(tensordict)
        start = None if tensordict is None else tensordict.exclude("next", "_reset")
        given = {} if start is None else indexable_leaves(start)
        loop: Rollout
        if (gradients := self.takes_tensors and wants_gradients(self, policy, given)) or self.on_tensors:
            watched = break_when_any_done or callback is not None
            loop = TensorRollout(self, policy, given, size, gradients=gradients, watched=watched, trusting=trust_policy)
        else:
            loop = Rollout(self, policy, None if start is None else to_row(start), size, trusting=trust_policy)
        if not auto_reset:
            loop.carry_on()

        def stop(row: Row, following: Row) -> bool:
            if callback is not None:
                callback(self, from_row(self, loop.row, size))
            return break_when_any_done and loop.finished is not None

        if not break_when_any_done:
            return loop.as_tensordict(loop.run(max_steps, stop=callback and stop))
        parts = []
        for taken in range(0, max_steps, _CHUNK):
            parts.append(loop.run(min(_CHUNK, max_steps - taken), stop=stop))
            if loop.finished is not None:
                break
        return loop.as_tensordict(join_columns(parts, len(size)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={list(self.batch_size)}, device={self.device})"

    def fake_tensordict(self) -> TensorDict:
        """A transition of zeros, as the specs describe it."""

        def zeros(*kinds: str) -> Leaves:
            return {key: leaf for kind in kinds for key, leaf in leaves_of(self._spec(kind).zero()).items()}

        following: Leaves = {under("next", key): leaf for key, leaf in zeros("observation", "reward", "done").items()}
        fake = self._nest({**zeros("state", "observation", "action", "done"), **following}, self.batch_size)
        return fake.exclude(*self._unrecorded) if self._unrecorded else fake

    def check_env_specs(self, **options: Any) -> None:
        """`check_env_specs` on this env, with `options` as its keywords."""
        check_env_specs(self, **options)

    def append_transform(self, transform: Callable[[TensorDictBase], TensorDictBase]) -> "EnvBase":
        """A `TransformedEnv` with `transform`, or a function of TensorDicts, around this env, which stays as it is."""
        return EnvBase._transformed(self, transform)

    def apply(self: EnvT, function: Callable[..., object]) -> EnvT:
        """Call `function` on every transform in this process, and on every env that lies beneath this one or is it."""
        function(self)
        return self

    def to(self: EnvT, device: torch.device | str | int) -> EnvT:
        """Have the specs, and the TensorDicts from now on, on `device`."""
        self.device = torch.device(device)
        self._set_specs(dict(self._specs))
        return self

    def set_seed(self, seed: int | None = None) -> int | None:
        """Give `seed` to the env, and to torch, which draws the actions. Returns a seed for a further env."""
        if seed is not None:
            torch.manual_seed(seed := as_seed(seed))
        self._set_seed(seed)
        return None if seed is None else derive_seeds(seed, 1, 0)[0]

    def start(self) -> None:
        """Open a batch of envs in workers again after `close`. Every env is ready as soon as it is made."""
        self.is_closed = False

    def close(self, *, raise_if_closed: bool = False) -> None:
        """Release what the env holds, and set `is_closed`. Closing twice is harmless, unless `raise_if_closed`."""
        if raise_if_closed and self.is_closed:
            raise RuntimeError(f"This {type(self).__name__} is closed already.")
        self.is_closed = True
        self._release()

    def _release(self) -> None:
        pass

    def __enter__(self: EnvT) -> EnvT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def train(self: EnvT, mode: bool = True) -> EnvT:
        """Let normalisers learn, or with `mode` False freeze them."""
        return self

    def eval(self: EnvT) -> EnvT:
        """Freeze normalisers."""
        return self.train(False)

    def state_dict(self) -> dict[str, Any]:
        """What the env has learnt, such as a normaliser's statistics. Not the simulator's state."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up what `state_dict` holds, which the method of that name gave."""
        if state_dict:
            raise KeyError(f"{type(self).__name__} has no state, but was given {list(state_dict)}.")

    # The rollout loop speaks in rows. These three translate for an env that speaks in TensorDicts.

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        if isinstance(mask, torch.Tensor):
            given = {key: value for key, value in row.items() if key not in (ANEW, UNSEEN)}
            given |= {} if ANEW in row else {"_reset": mask[..., None]}
            data = self._given(given, mask.shape) if given or mask.shape != self.batch_size else None
            return _own(self._reset_leaves(data, mask.shape, self._reset_keywords))
        if np.count_nonzero(mask) < mask.size:
            row = {**row, "_reset": mask[..., None]}
        data = from_row(self, row, mask.shape) if row or mask.shape != self.batch_size else None
        leaves = self._reset_leaves(data, mask.shape, self._reset_keywords)
        return {key: to_array(value) for key, value in leaves.items()}

    def step_row(self, row: Row) -> Row:
        size = self.batch_size if self.batch_locked else row["done"].shape[:-1]
        if isinstance(row.get("done"), torch.Tensor):
            return _own(self._completed(self._step(self._given(row, size)), "_step", size, self.row_layout.after_step))
        output = self._step(self._step_input(row, size))
        if type(output) is TensorDict and self.batch_locked:
            following, layout = self._step_output(output), self.row_layout
            settled = layout.has_two_flags and "done" in following and following.keys().isdisjoint(_OTHER_FLAGS)
            if settled:
                following["terminated"] = following["done"].astype(bool)
            # Usually nothing else is missing or misshapen, and the torch operations of `_completed` are saved.
            if layout.after_step.keys() <= following.keys() and all(
                following[key].shape == shape for key, (shape, _) in layout.signals.items()
            ):
                if not settled:
                    layout.settle_done(following)
                return following
        leaves = self._completed(output, "_step", size, self.row_layout.after_step)
        return {key: to_array(value) for key, value in leaves.items()}

    def _given(self, row: Row, size: Sequence[int]) -> TensorDict:
        """Copies of a row's tensors, since the env may work in place."""
        return from_row(self, {key: copied(value) for key, value in row.items()}, size)

    # Wrapping and unwrapping a Python object costs more than all else in a step. So for one env with flat data,
    # an object that `_step` returned goes back to it in the same wrapper.

    def _step_input(self, row: Row, size: Sequence[int]) -> TensorDict:
        if size or self.device is not None:
            return from_row(self, row, size)
        leaves = {}
        for key, array in row.items():
            if type(key) is not str:
                return from_row(self, row, size)
            wrapped = self._wrapped.get(key)
            same = wrapped is not None and array.shape == () and array.item() is wrapped[0]
            leaves[key] = wrapped[1] if wrapped and same else to_leaf(array)
        return TensorDict._new_unsafe(leaves, size, nested=False)  # Any entry fits a batch size of [].

    def _step_output(self, output: TensorDict) -> Row:
        row: Row = {}
        wrapped: dict[Key, tuple[object, NonTensorData]] = {}
        for key, value in output.items():
            if type(value) is torch.Tensor:
                row[key] = to_array(value)
            elif type(value) is NonTensorData and not output.batch_size:
                wrapped[key] = (item := value.data), value
                row[key] = np.fromiter([item], object, 1).reshape(())
            else:
                self._wrapped = {}
                return to_row(output)
        self._wrapped = wrapped
        return row

    def step_row_into(self, row: Row, out: Row, index: int) -> None:
        """Step as member `index` of a batch: `row` and `out` have one more dimension, in front."""
        write_member(self.step_row({key: value[index, ...] for key, value in row.items()}), out, index)

    def _reset_leaves(self, data: TensorDictBase | None, size: Sequence[int], kwargs: Keywords) -> Leaves:
        leaves = self._completed(self._reset(data, **kwargs), "_reset", size, self.row_layout.after_reset)
        leaves.pop("_reset", None)
        return leaves

    def _completed(self, output: TensorDictBase, method: str, size: Sequence[int], required: Forms) -> Leaves:
        """The output's leaves with every flag, and with rewards and flags in the specs' shapes."""
        if not isinstance(output, TensorDictBase):
            raise TypeError(f"{type(self).__name__}.{method} must return a TensorDict, not {type(output).__name__}.")
        leaves, layout, leading = leaves_of(output), self.row_layout, leading_dims(self, size)
        for key, (shape, _) in layout.signals.items():
            value = leaves.get(key)
            if value is not None and value.shape != leading + shape:
                if value.numel() != np.prod(leading + shape):
                    raise ValueError(
                        f"{key!r} from {method} has shape {list(value.shape)}, but its spec has {list(shape)}."
                    )
                leaves[key] = value.reshape(leading + shape)
        if not required.keys() <= leaves.keys():
            layout.fill_flags(leaves, leading, self.device)
            if absent := [key for key in required if key not in leaves]:
                raise KeyError(f"{type(self).__name__}.{method} did not return {absent[0]!r}, which is in the specs.")
        layout.settle_done(leaves)
        return leaves

    def _batch_size_of(self, data: TensorDictBase) -> torch.Size:
        size, own = data.batch_size, self.batch_size
        if size != own and (self.batch_locked or size[len(size) - len(own) :] != own):
            raise ValueError(f"The TensorDict has batch size {list(size)}, but the env has {list(own)}.")
        return size

    def _nest(self, leaves: Leaves, size: Sequence[int]) -> TensorDict:
        return nest(leaves, size, self.device, self.row_layout.groups)


def _own(leaves: Leaves) -> Leaves:
    """Copies, since an env may reuse its buffers."""
    return {key: leaf.clone() if isinstance(leaf, torch.Tensor) else to_array(leaf) for key, leaf in leaves.items()}


@contextlib.contextmanager
def resetting_with(env: EnvBase, keywords: Keywords) -> Iterator[None]:
    """Hold the keywords of a reset for the simulator, since rows cannot carry them."""
    outer, env._reset_keywords = env._reset_keywords, keywords
    try:
        yield
    finally:
        env._reset_keywords = outer


def forwarded(env: EnvBase, name: str, holder: str) -> Any:
    """For `__getattr__`: a public attribute of what the env wraps, which it keeps as `holder`."""
    if not name.startswith("_") and holder in vars(env):
        inner = vars(env)[holder]
        for owner in (inner, getattr(inner, "unwrapped", inner)):
            with contextlib.suppress(AttributeError):
                return getattr(owner, name)
    raise AttributeError(f"{type(env).__name__!r} object has no attribute {name!r}")


class ArrayEnv(EnvBase):
    """An env that works on rows, and builds TensorDicts only for callers that ask for them.

    Subclasses write `_reset_arrays` and `_step_arrays`, which mean what `reset_row` and `step_row`
    do. They return new arrays for every key in the specs, and never write to those they are given.
    """

    _reset_takes: tuple[str, ...] = ()  # The keywords of `reset` that `_reset_arrays` looks for in `_reset_keywords`.

    @property
    def takes_tensors(self) -> bool:
        return False

    def _reset_arrays(self, row: Row, mask: np.ndarray) -> Row:
        raise NotImplementedError

    def _step_arrays(self, row: Row) -> Row:
        raise NotImplementedError

    def _check_keywords(self, keywords: Keywords) -> None:
        for name in keywords:
            if name not in self._reset_takes:
                hint = " Use set_seed." * (name == "seed")
                raise TypeError(f"This {type(self).__name__}'s reset takes no {name!r}.{hint}")

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        self._check_keywords(kwargs)
        size = self.batch_size if tensordict is None else tensordict.batch_size
        like = self._form_for(tensordict)
        row = {} if tensordict is None else row_like(like, tensordict)
        mask = (
            in_form_of(like, row.pop("_reset").reshape(size) != 0) if "_reset" in row else filled(like, size, bool, 1)
        )
        with resetting_with(self, kwargs):
            return from_row(self, self._reset_arrays(row, mask), size)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        row = row_like(like := self._form_for(tensordict), tensordict)
        row.setdefault("done", filled(like, (*tensordict.batch_size, 1), bool))
        return from_row(self, self._step_arrays(row), tensordict.batch_size)

    def _form_for(self, data: TensorDictBase | None) -> np.ndarray:
        """An array or a tensor, as the rows made of `data` should hold."""
        if self.on_tensors or (self.takes_tensors and data is not None and data.requires_grad):
            return as_mask(torch.empty(0, device=self.device))
        return np.empty(0)

    # A user's subclass may still override `_reset` or `_step`, and is then called through them.

    def reset_row(self, row: Row, mask: np.ndarray) -> Row:
        if type(self)._reset is not ArrayEnv._reset:
            return super().reset_row(row, mask)
        if self._reset_keywords:
            self._check_keywords(self._reset_keywords)
        return self._reset_arrays(row, mask)

    def step_row(self, row: Row) -> Row:
        return self._step_arrays(row) if type(self)._step is ArrayEnv._step else super().step_row(row)
