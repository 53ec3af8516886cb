"""Stand-ins that hold to the contracts of Isaac Lab, mjlab and ManiSkill.

Each env counts its steps, and its episodes last 3, 4, 5, ... steps by its number. Odd envs terminate, and even ones
time out. The policy sees the count and a cue, and is paid for matching the cue. The critic also sees the steps left.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch


class Counting:
    made = 0

    def __init__(self, num_envs=4, device="cpu", **cfg):
        type(self).made += 1
        self.num_envs, self.device, self.cfg, self.is_closed = num_envs, device, SimpleNamespace(**cfg), False
        self.single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        numbers = torch.arange(num_envs, device=device)
        self.lengths, self.falls = 3 + numbers % 4, numbers % 2 == 1
        self.count, self.cue, self.reward = torch.zeros((3, num_envs), device=device)
        self.terminated, self.time_outs = torch.zeros((2, num_envs), dtype=torch.bool, device=device)
        self.seen, self.extras = torch.zeros((num_envs, 2), device=device), {}

    def __reduce_ex__(self, protocol):
        raise AssertionError("A simulator cannot be copied.")

    def observe(self):
        self.seen.copy_(torch.stack([self.count, self.cue], -1))
        return {"policy": self.seen, "critic": torch.stack([self.count, self.cue, self.lengths - self.count], -1)}

    def restart(self, rows):
        self.count.masked_fill_(rows, 0)
        self.cue.copy_(torch.where(rows, torch.rand_like(self.cue) * 2 - 1, self.cue))

    def restart_ids(self, ids, seed):
        if seed is not None:
            torch.manual_seed(seed)
        rows = torch.zeros_like(self.falls)
        self.restart(~rows if ids is None else rows.index_fill(0, ids, True))

    def advance(self, action):
        assert action.shape == (self.num_envs, 1)
        assert action.device == self.count.device
        self.count += 1
        self.reward.copy_(1 - (action[:, 0] - self.cue).abs())
        action.zero_()  # It may use what it is given as a buffer.
        over = self.count >= self.lengths
        self.terminated.copy_(over & self.falls)
        self.time_outs.copy_(over & ~self.falls)
        return over

    def close(self):
        self.is_closed = True


class Direct(Counting):
    """Isaac Lab's direct envs, which cannot reset some envs alone."""

    def reset(self, seed=None, options=None):
        self.restart_ids(None, seed)
        return self.observe(), self.extras

    def step(self, action):
        over = self.advance(action)
        if getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {name: x.clone() for name, x in self.observe().items()}
        self.restart(over)
        return self.observe(), self.reward, self.terminated, self.time_outs, self.extras


class Managed(Direct):
    def reset(self, seed=None, env_ids=None, options=None):
        self.restart_ids(env_ids, seed)
        return self.observe(), self.extras


class Mjlab(Managed):
    def __init__(self, num_envs=4, device="cpu", auto_reset=True):
        super().__init__(num_envs, device, auto_reset=auto_reset)
        self.single_action_space = SimpleNamespace(shape=(1,), low=-float("inf"), high=float("inf"))

    def observe(self):
        groups = super().observe()
        return {"actor": groups["policy"], "critic": groups["critic"]}

    def step(self, action):
        if self.cfg.auto_reset:
            return super().step(action)
        if (self.count >= self.lengths).any():
            raise RuntimeError("A finished env must be reset first.")
        self.advance(action)
        return self.observe(), self.reward, self.terminated, self.time_outs, self.extras


class ManiSkill(Counting):
    """With `auto_reset`, as under ManiSkillVectorEnv."""

    obs_mode = "state"

    def __init__(self, num_envs=4, device="cpu", auto_reset=True):
        super().__init__(num_envs, device)
        del self.cfg
        if auto_reset:
            self.auto_reset = True

    def observe(self):
        return super().observe()["policy"]

    def reset(self, *, seed=None, options=None):
        self.restart_ids((options or {}).get("env_idx"), seed)
        return self.observe(), {"success": torch.zeros_like(self.falls)}

    def step(self, action):
        over = self.advance(action)
        info = {"success": self.terminated.clone()}
        if hasattr(self, "auto_reset") and over.any():
            final = {"final_observation": self.observe().clone(), "_final_observation": over, "final_info": info}
            self.restart(over)
            info = {"success": torch.zeros_like(over), **final}
        return self.observe(), self.reward, self.terminated, self.time_outs, info
