"""A policy trained by gradients through its env. Run it with `python`, or with `canter run`."""

import argparse

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import CatTensors, EnvBase, Transform, UnsqueezeTransform, check_env_specs
from torchrl.envs.transforms.transforms import _apply_to_composite


class Cart(EnvBase):
    """Push a cart on a spring to 1, and keep it there. The state travels in the TensorDict."""

    batch_locked = False

    def __init__(self):
        super().__init__(batch_size=[])
        self.observation_spec = Composite(position=Unbounded(()), speed=Unbounded(()))
        self.state_spec = self.observation_spec.clone()
        self.action_spec, self.reward_spec = Bounded(-4, 4, (1,)), Unbounded((1,))

    def _reset(self, tensordict):
        shape = () if tensordict is None else tensordict.shape
        return TensorDict({"position": torch.rand(shape) * 4 - 2, "speed": torch.zeros(shape)}, shape)

    def _step(self, tensordict):
        position, push = tensordict["position"], tensordict["action"].squeeze(-1).clamp(-4, 4)
        speed = tensordict["speed"] + 0.1 * (push - position)
        position = position + 0.1 * speed
        reward = -(position - 1).square().unsqueeze(-1)
        done = torch.zeros_like(reward, dtype=torch.bool)
        return TensorDict({"position": position, "speed": speed, "reward": reward, "done": done}, tensordict.shape)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Squash(Transform):
    def _apply_transform(self, value):
        return value.tanh()

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    @_apply_to_composite
    def transform_observation_spec(self, spec):
        return Bounded(-1, 1, spec.shape, dtype=spec.dtype)


parser = argparse.ArgumentParser()
parser.add_argument("--frames", type=int, default=1_280_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

state = ["position", "speed"]
env = Cart().append_transform(UnsqueezeTransform(dim=-1, in_keys=state, in_keys_inv=state))
env.append_transform(Squash(in_keys=["speed"], out_keys=["squashed"]))
env.append_transform(CatTensors(["position", "squashed"], out_key="observation", del_keys=False))
env.set_seed(args.seed)
check_env_specs(env)

net = nn.Sequential(nn.LazyLinear(32), nn.Tanh(), nn.LazyLinear(1))
policy = TensorDictModule(net, in_keys=["observation"], out_keys=["action"])
optim = torch.optim.Adam(policy.parameters(), lr=3e-3)
for _ in range(args.frames // (32 * 50)):
    rollout = env.rollout(50, policy, tensordict=env.reset(TensorDict(batch_size=[32])), auto_reset=False)
    (-rollout["next", "reward"].mean()).backward()
    optim.step()
    optim.zero_grad()

with torch.no_grad():
    rollout = env.rollout(50, policy, tensordict=env.reset(TensorDict(batch_size=[1000])), auto_reset=False)
print(f"Score: {rollout['next', 'reward'].mean().item():.2f}")
