"""A function's graphs on the CPU: when one is recorded, which one a call gets, and when the function runs itself."""

import contextlib
import inspect
import math
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar, cast

import torch
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from canter.graphs.effects import is_understood
from canter.graphs.graph import FLOAT_TYPES, Disagrees, Gradients, Graph, own_copy, shares_memory
from canter.graphs.program import GaveWay
from canter.graphs.recording import Call, NeedsFloats, Recording, is_plain, record
from canter.graphs.tracing import RECURRENCE, runs_eagerly
from canter.graphs.trees import Structure, flatten, unflatten

T = TypeVar("T")
MOST_GRAPHS = 16  # Of one function. A further one takes the place of the oldest.
_MOST_SIGNATURES = 256
_ATTEMPTS = 4  # Recordings in which to find two in a row that agree. A first call often sets things up.
_PAID_OFF = 500  # Replays that are worth about one build.
_SEALED = "_sealed_for_graphs"
_enabled = ContextVar("graphs", default=True)


class GraphWarning(UserWarning):
    """A function runs eagerly, since no graph could stand in for it."""


@contextlib.contextmanager
def cpu_graphs(enabled: bool) -> Iterator[None]:
    """Within this, unless `enabled`, nothing is replayed on the CPU: not captured functions, losses or policies."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def seal(module: nn.Module) -> None:
    """Promise that the module's tensors will only ever change in place, and its attributes not at all."""
    vars(module)[_SEALED] = True


def is_sealed(module: object) -> bool:
    return getattr(module, _SEALED, False)


def are_enabled() -> bool:
    return _enabled.get()


def may_replay() -> bool:
    return runs_eagerly() and _enabled.get()


def modes() -> Hashable:
    """The switches that a function's operations depend on, besides its arguments."""
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return gradients, torch.get_default_dtype(), interaction_type(), RECURRENCE.chosen


@dataclass
class _Signature:
    """What is known of the calls with one set of shapes and constants."""

    wait: float  # Ordinary calls until the next recording.
    graphs: list[Graph] = field(default_factory=list)
    previous: Recording | None = None
    attempts: int = 0
    setbacks: int = 0


def _call(function: Callable[..., object], structure: Structure, keywords: bool, leaves: Sequence[object]) -> object:
    given = unflatten(structure, iter(leaves))
    assert isinstance(given, tuple)
    return function(*given[0], **given[1]) if keywords else function(*given)


class Replayed(Generic[T]):
    """`function`, replayed once it has been called `warmup` times with the same shapes and constants.

    Recording is part of two ordinary calls. With `owner`, the function is that module's own doing, and it is recorded
    only if the module is understood. It then has no effects in Python, so recordings are rehearsals, and are undone.
    If `sealed`, nothing else can reach what the function uses, and replays do not look for changes.
    If `quiet`, nobody asked for a graph, so nobody is told when there is none.
    """

    differentiable = False

    def __init__(
        self,
        function: Callable[..., T],
        warmup: int = 3,
        *,
        owner: nn.Module | None = None,
        sealed: bool = False,
        quiet: bool = False,
    ) -> None:
        self.function, self.warmup, self.owner, self.sealed, self._warned = function, warmup, owner, sealed, quiet
        self._signatures: dict[Hashable, _Signature] = {}
        self._graphs: list[tuple[_Signature, Graph]] = []
        self._fixed: set[int] = set()  # The places, among the arguments' leaves, where a float has to be a constant.
        self._evictions = 0
        self.lock = threading.Lock()
        self.latest: Graph | None = None  # What served the last call.
        self.latest_structure: Structure = None  # Of its arguments.

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts without graphs."""
        options = {"owner": self.owner, "sealed": self.sealed, "_warned": self._warned}
        return type(self), (self.function, self.warmup), options

    def keeps(self, graph: Graph) -> bool:
        return any(graph is each for _, each in self._graphs)

    def __call__(self, *args: object, **kwargs: object) -> T:
        if not runs_eagerly():  # It becomes part of whatever is being traced.
            return self.function(*args, **kwargs)
        return cast(T, self._serve(args, kwargs))  # Rebuilt in the structure that the function gave.

    def _serve(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        leaves: list[object] = []
        structure = flatten((args, kwargs) if kwargs else args, leaves)
        call = partial(_call, self.function, structure, bool(kwargs))
        self.latest, self.latest_structure = None, structure
        # The graphs have one set of buffers, so a second thread does without.
        if not (_enabled.get() and self.lock.acquire(blocking=False)):
            return self._eagerly(call, leaves)
        try:
            return self._dispatch(call, (structure, bool(kwargs)), leaves)
        except GaveWay:
            return self._eagerly(call, leaves)
        except NeedsFloats as needs:
            self._fixed |= needs.places
            return self._eagerly(call, leaves)
        finally:
            self.lock.release()

    def again(self) -> bool:
        """Replay the last call for its effects alone, on the inputs that it left in place. False if it cannot."""
        if not self.sealed or self.latest is None or self.latest.changed:
            return False
        try:
            self.latest.run()
        except GaveWay:
            return False
        return True

    def repeater(self, *constants: Hashable) -> Callable[[], object]:
        """A call with these arguments for its effects alone. If sealed, it soon goes straight to its graph."""
        direct: list[Graph] = []

        def repeat() -> None:
            if direct:
                try:
                    return direct[0].run()
                except GaveWay:
                    pass
            self(*constants)
            direct[:] = [self.latest] if self.sealed and self.latest is not None else []

        return repeat

    def _dispatch(self, call: Call, form: Hashable, leaves: list[object]) -> object:
        forms = [
            (x.shape, x.dtype)
            if isinstance(x, Tensor)
            else float
            if isinstance(x, FLOAT_TYPES) and i not in self._fixed
            else (type(x), x)
            for i, x in enumerate(leaves)
        ]
        try:
            signature = self._signatures.get(key := (form, modes(), *forms)) or self._add_signature(key)
        except TypeError:
            self._warn("an argument is neither a tensor nor a value that can be hashed")
            return self._eagerly(call, leaves)
        graph: Graph | None
        for graph in signature.graphs:
            if graph.holds():
                break
        else:
            signature.wait -= 1
            if signature.wait >= 0 or not all(is_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
                return self._eagerly(call, leaves)
            if self.owner is None:
                return self._record(signature, call, leaves)
            if (graph := self._rehearse(signature, call, leaves)) is None:
                return self._eagerly(call, leaves)
        result = graph(leaves)
        self.latest = graph
        return result

    def _scalars(self, leaves: list[object]) -> list[int]:
        return [i for i, leaf in enumerate(leaves) if isinstance(leaf, FLOAT_TYPES) and i not in self._fixed]

    def _add_signature(self, key: Hashable) -> _Signature:
        if len(self._signatures) >= _MOST_SIGNATURES:
            del self._signatures[next(key for key, each in self._signatures.items() if not each.graphs)]
            hint = ", and it needs a float as a Python number" if self._fixed else ""
            self._warn(f"its arguments have had over {_MOST_SIGNATURES} sets of shapes and constants{hint}")
        signature = self._signatures[key] = _Signature(self._patience(self._evictions // MOST_GRAPHS))
        return signature

    def _patience(self, setbacks: int) -> int:
        """Each time that a build is wasted the next one waits longer, so the waste stays a small share of the time."""
        return max(self.warmup - (self.owner is None), 0) + (16 << 2 * setbacks if setbacks else 0)

    def _eagerly(self, call: Call, leaves: list[object]) -> object:
        """An ordinary call, with the terms of a replay: nothing that goes in or comes out is tied to autograd."""
        results: list[object] = []
        structure = flatten(call([x.detach().cpu() if isinstance(x, Tensor) else x for x in leaves]), results)
        return unflatten(structure, (x.detach().clone() if isinstance(x, Tensor) else x for x in results))

    def _record(self, signature: _Signature, call: Call, leaves: list[object]) -> object:
        earlier = [] if signature.previous is None else signature.previous.tape.tensors
        gradients = [(tensor, tensor.grad) for _, tensor in earlier if tensor.is_leaf and tensor.requires_grad]
        roots = [] if self.sealed else [self.function, *(x for x in leaves if not isinstance(x, Tensor | int | float))]
        recording = record(call, leaves, self._scalars(leaves), roots=roots)
        inputs = [(leaf, own) for leaf, own in zip(leaves, recording.inputs, strict=True) if own is not None]
        changed = [pair for buffer, pair in enumerate(inputs, 1) if buffer in recording.tape.before]
        if changed and shares_memory(leaves):  # Its copies of them did not.
            recording.tape.undo()
            self._set_back(signature, "it changes arguments in place that share their memory")
            return self._eagerly(call, leaves)
        self._consider(signature, call, recording, gradients)
        for leaf, own in changed:
            if isinstance(leaf, Tensor):
                leaf.detach().copy_(own)
        return unflatten(recording.structure, map(own_copy, recording.results))

    def _rehearse(self, signature: _Signature, call: Call, leaves: list[object]) -> Graph | None:
        assert self.owner is not None
        lazy = any(isinstance(param, nn.UninitializedParameter) for param in self.owner.parameters())
        if lazy or not is_understood(self.owner):
            self._set_back(signature, "some of its modules have hooks, or code that is not understood")
        scalars = self._scalars(leaves)
        while signature.wait < 0 and self._scalars(leaves) == scalars:
            recording = record(call, leaves, scalars, self.differentiable)
            try:
                graph = self._consider(signature, call, recording, ())
            finally:
                recording.tape.undo()
            if graph is not None:
                return graph
        return None

    def _consider(self, signature: _Signature, call: Call, recording: Recording, gradients: Gradients) -> Graph | None:
        """Build a graph if this recording agrees with the one before."""
        previous, signature.previous = signature.previous, recording
        signature.attempts += 1
        if (refusal := recording.tape.refusal) is not None:
            if recording.read:
                self._fixed |= recording.read
            elif signature.attempts >= _ATTEMPTS or (previous is not None and previous.tape.refusal is not None):
                self._set_back(signature, refusal)
            return None
        if previous is None:
            return None
        if (difference := recording.difference(previous)) is not None:
            if signature.attempts >= _ATTEMPTS:
                self._set_back(signature, difference)
            return None
        try:
            graph = self._graph(call, recording, gradients)
        except Exception as error:  # Whatever went wrong in building, the function itself still works.
            self._set_back(signature, str(error) if isinstance(error, Disagrees) else f"building it failed: {error!r}")
            signature.wait = math.inf
            return None
        self._keep(signature, graph)
        return graph

    def _graph(self, call: Call, recording: Recording, gradients: Gradients) -> Graph:
        return Graph(recording, [] if self.owner is None else [self.owner], gradients, self.sealed)

    def _keep(self, signature: _Signature, graph: Graph) -> None:
        # An earlier one may hold again, as after eval() and train(). But it may also be keeping old weights alive.
        if signature.graphs:
            signature.setbacks = 0 if signature.graphs[0].replays >= _PAID_OFF else signature.setbacks + 1
            if signature.setbacks > 1 and not any(each.replays for each in signature.graphs):
                self._warn("something that it reads in Python is changed or replaced between every two calls")
        signature.graphs = [graph, *signature.graphs[:2]]
        signature.previous, signature.attempts = None, 0
        signature.wait = self._patience(max(signature.setbacks - 1, 0))
        self._graphs = [(owner, each) for owner, each in [*self._graphs, (signature, graph)] if each in owner.graphs]
        if len(self._graphs) > MOST_GRAPHS:
            owner, oldest = self._graphs.pop(0)
            owner.graphs.remove(oldest)
            self._evictions += 1
            owner.wait = self._patience(1 + self._evictions // MOST_GRAPHS)

    def _set_back(self, signature: _Signature, reason: str) -> None:
        signature.setbacks += 1
        signature.previous, signature.attempts, signature.wait = None, 0, self._patience(signature.setbacks)
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            function = self.function.func if isinstance(self.function, partial) else self.function
            name = getattr(function, "__name__", type(function).__name__).lstrip("_")
            frames = enumerate(traceback.walk_stack(inspect.currentframe()))
            level = next(i for i, (frame, _) in frames if frame.f_globals is not globals())
            warnings.warn(f"{name} runs eagerly, not as a graph: {reason}.", GraphWarning, stacklevel=level + 1)
