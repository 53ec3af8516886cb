"""A maker of envs that can be sent anywhere, and whose envs share their normalisers' statistics."""

import pickle

import torch
from tensordict import TensorDict

from canter.envs.base import EnvBase, EnvMaker, Keywords
from canter.envs.transforms.normalize import VecNorm
from canter.envs.transforms.shared_sums import SumsFolder
from canter.processes.remote import pickled


class EnvCreator:
    """Makes an env by `create_env_fn` with `create_env_kwargs`. Even around a lambda, any pickler can send it.

    With `share_memory`, the `VecNorm`s of all the envs that it makes learn together, in any process of this machine.
    """

    def __init__(
        self, create_env_fn: EnvMaker, create_env_kwargs: Keywords | None = None, share_memory: bool = True
    ) -> None:
        if not callable(create_env_fn):
            raise TypeError(f"EnvCreator needs a function that makes an env, not {type(create_env_fn).__name__}.")
        self.create_env_fn, self.create_env_kwargs = create_env_fn, dict(create_env_kwargs or {})
        self._folder = SumsFolder() if share_memory else None

    def __call__(self, **kwargs: object) -> EnvBase:
        """A new env. `kwargs` take the place of those in `create_env_kwargs`."""
        env = self.create_env_fn(**{**self.create_env_kwargs, **kwargs})
        parts: list[object] = []
        if self._folder is not None and isinstance(env, EnvBase):
            env.apply(parts.append)
            for number, norm in enumerate(part for part in parts if isinstance(part, VecNorm) and not part.frozen):
                norm._share(self._folder, number)
        return env

    def state_dict(self) -> dict[str, TensorDict]:
        """Under "_extra_state", the first `VecNorm`'s own "KEY_sum", "KEY_ssq" and "KEY_count". They can be edited."""
        if self._folder is None:
            raise RuntimeError("Without share_memory an EnvCreator has no state. Ask one of its envs.")
        if not self._folder.sums(0):
            self().close()
        sums = {name: torch.from_numpy(array) for name, array in self._folder.sums(0).items()}
        return {"_extra_state": TensorDict(sums)} if sums else {}

    def __getstate__(self) -> bytes:
        return pickled(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
