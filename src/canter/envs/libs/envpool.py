"""EnvPool's simulators, which step on threads of their own."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import VectorEnv

from canter.data.specs import Device
from canter.envs.libs.gym import GymWrapper
from canter.envs.seeding import derive_seeds
from canter.errors import InputError, require, suggest


class MultiThreadedEnv(GymWrapper):
    """`num_workers` of EnvPool's `env_name`. `create_env_kwargs` go to `envpool.make`."""

    def __init__(
        self,
        num_workers: int,
        env_name: str,
        *,
        create_env_kwargs: Mapping[str, Any] | None = None,
        categorical_action_encoding: bool = False,
        device: Device = None,
    ) -> None:
        if num_workers < 1:
            raise ValueError(f"A batch needs at least one env, not {num_workers}.")
        known = require("envpool", "envpool").list_all_envs()
        if env_name not in known:
            raise InputError(f"EnvPool has no env {env_name!r}. {suggest(env_name, known)}".rstrip())
        self.num_workers, self.env_name, self._options = num_workers, env_name, dict(create_env_kwargs or {})
        super().__init__(self._pool(self._options.pop("seed", None)), categorical_action_encoding, device=device)

    def _pool(self, seed: Any) -> VectorEnv:
        # A pool gives row i `seed + i`, as a 32-bit number, and has a fixed seed by default.
        first = derive_seeds(seed, 1)[0] >> 1
        make = require("envpool", "envpool").make_gymnasium
        return make(self.env_name, num_envs=self.num_workers, seed=first, **self._options)

    def _set_seed(self, seed: int | None) -> None:
        """A pool takes its seed when it is made, so this makes a new one."""
        pool = self._pool(seed)
        self._env.close()
        self._use(pool)
