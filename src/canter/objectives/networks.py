"""A loss's networks: their targets, and their parameters as TensorDicts."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tensordict.nn import TensorDictModuleBase, TensorDictParams
from torch import Tensor, nn

from canter.objectives.keyed import KeyedModule
from canter.objectives.parameters import parameters_of
from canter.objectives.targets import fill_lazy, target_of

HolderT = TypeVar("HolderT", bound="NetworkHolder")


class NetworkHolder(KeyedModule):
    """For each network NAME, `NAME_params` is a TensorDict of the very parameters that train. Several critics are under
    "0", "1" and so on. `target_NAME_params` holds the target's, or where there is none the network's own, detached.
    """

    _delayed: tuple[str, ...] = ()
    _converted: dict[str, set[int]] = {}  # For each converted network, its parameters that another is to train.
    _held: dict[str, TensorDictParams] = {}

    def convert_to_functional(
        self,
        module: nn.Module,
        module_name: str,
        *,
        create_target_params: bool = False,
        compare_against: Iterable[Tensor] | None = None,
    ) -> None:
        """Take on `module` as the network `module_name`, with a target for the updaters if `create_target_params`.

        Its parameters that are also in `compare_against` are detached in `NAME_params`.
        """
        self._delayed = tuple(name for name in self._delayed if name != module_name)
        setattr(self, module_name, module)
        self._converted = {**self._converted, module_name: set(map(id, compare_against or ()))}
        if create_target_params:
            pairs = [[[*each.modules(), *each.parameters()] for each in pair] for pair in self.target_pairs()]
            shared: dict[int, object] = {
                id(part): twin for own, twins in pairs for part, twin in zip(own, twins, strict=True)
            }
            setattr(self, f"target_{module_name}", target_of(module, shared))
            self._delayed = (*self._delayed, module_name)
        self._hold()

    def _hold(self) -> None:
        """They are kept, since the user's code asks for them while `to_module` has put others in their place."""
        names = [f"{prefix}{name}_params" for name in self._converted for prefix in ("", "target_")]
        self._held = {name: self._parameters_called(name) for name in names}

    def _apply(self: HolderT, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HolderT:
        super()._apply(fn, recurse)
        if self._held:  # Moving a module replaces its buffers.
            self._hold()
        return self

    def _parameters_called(self, attribute: str) -> TensorDictParams:
        name = attribute.removeprefix("target_").removesuffix("_params")
        if attribute.startswith("target_"):
            fill_lazy(self.target_pairs())
            return parameters_of(self._target_of(name), name not in self._delayed)
        others: Iterable[Tensor] = ()
        if name != "actor_network" and vars(self).get("separate_losses"):
            others = self.get_submodule("actor_network").parameters()
        return parameters_of(self.get_submodule(name), self._converted.get(name) or set(map(id, others)))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in self._held:
                return self._held[name]
            if name.endswith("_params") and self._modules.get(name.removeprefix("target_")[:-7]) is not None:
                return self._parameters_called(name)
            raise

    def _target_of(self, name: str) -> TensorDictModuleBase:
        return getattr(self, f"target_{name}" if name in self._delayed else name)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each delayed network with its target."""
        return [(getattr(self, name), self._target_of(name)) for name in self._delayed]

    def train(self: HolderT, mode: bool = True) -> HolderT:
        """Set the training `mode` of all but the targets."""
        super().train(mode)
        for _, target in self.target_pairs():  # Or their own forward passes would move BatchNorm's statistics.
            target.eval()
        return self
