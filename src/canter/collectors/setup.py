"""How a collector makes its env and its rollout loop, in whichever process that is."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from canter.data.keys import under
from canter.data.specs import Device
from canter.envs import EnvBase, InitTracker, StepCounter, TransformedEnv
from canter.envs.base import EnvMaker, Keywords
from canter.envs.rollout import Policy, Rollout
from canter.envs.tensor_rollout import TensorRollout
from canter.modules.program import device_of

EnvSource = EnvBase | EnvMaker


@dataclass(frozen=True)
class Setup:
    """Its entries are the collectors' arguments of those names."""

    max_frames_per_traj: int | None = None
    env_device: Device = None
    auto_register_policy_transforms: bool | None = None
    trust_policy: bool | None = None
    compile_policy: bool | Mapping[str, object] | None = None
    compact_obs: bool = False

    def make_env(self, source: EnvSource, options: Keywords | None, policy: Policy | None) -> EnvBase:
        if not (isinstance(source, EnvBase) or callable(source)):
            raise TypeError(
                f"A collector needs a Canter env or a function that makes one, not {type(source).__name__}."
            )
        if options and isinstance(source, EnvBase):
            raise TypeError("create_env_kwargs go to a function that makes an env, but the env is made already.")
        env = source if isinstance(source, EnvBase) else source(**(options or {}))
        if not isinstance(env, EnvBase):
            raise TypeError(f"A collector needs a Canter env, not {type(env).__name__}.")
        env = env if self.env_device is None else env.to(self.env_device)
        modules = policy.modules() if self.auto_register_policy_transforms and isinstance(policy, nn.Module) else ()
        for make_primer in filter(None, (getattr(module, "make_tensordict_primer", None) for module in modules)):
            if "is_init" not in env.observation_keys:
                env = env.append_transform(InitTracker())
            if not set((primer := make_primer()).primers.keys(True, True)) <= set(env.observation_keys):
                env = env.append_transform(primer)
        limited = self.max_frames_per_traj is not None and self.max_frames_per_traj > 0
        return TransformedEnv(env, StepCounter(self.max_frames_per_traj)) if limited else env

    def make_loop(self, env: EnvBase, on_tensors: bool) -> Rollout:
        """It has no policy yet."""
        loop = (TensorRollout if on_tensors else Rollout)(env, trusting=bool(self.trust_policy))
        if isinstance(self.compile_policy, Mapping) or self.compile_policy:
            loop.compiling = self.compile_policy if isinstance(self.compile_policy, Mapping) else {}
        if self.compact_obs:
            loop.unrecorded |= {under("next", key) for key in env.row_layout.leaves("observation", "state")}
        return loop


def placed_on(policy: Policy | None, device: Device) -> Policy | None:
    """The policy, or a copy of it if it lives on another device."""
    elsewhere = device is not None and device_of(policy) != torch.empty(0, device=device).device
    return copy.deepcopy(policy).to(device) if elsewhere and isinstance(policy, nn.Module) else policy
