"""MAPPO on VMAS. Run it with `python`, or with `canter run`."""

import argparse

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data.replay_buffers import ReplayBuffer
from torchrl.data.replay_buffers.samplers import SamplerWithoutReplacement
from torchrl.data.replay_buffers.storages import LazyTensorStorage
from torchrl.envs import ExplorationType, RewardSum, TransformedEnv, set_exploration_type
from torchrl.envs.libs.vmas import VmasEnv
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.modules.models.multiagent import MultiAgentMLP
from torchrl.objectives import ClipPPOLoss, ValueEstimators

parser = argparse.ArgumentParser()
parser.add_argument("--frames", type=int, default=60_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

env = VmasEnv(scenario="navigation", num_envs=60, continuous_actions=True, max_steps=100, seed=args.seed, n_agents=3)
env = TransformedEnv(env, RewardSum(in_keys=[env.reward_key], out_keys=[("agents", "episode_reward")]))
seen, spec = env.observation_spec["agents", "observation"].shape[-1], env.full_action_spec_unbatched[env.action_key]
sizes = {"n_agent_inputs": seen, "n_agents": env.n_agents, "share_params": True, "depth": 2, "num_cells": 64}
net = nn.Sequential(MultiAgentMLP(n_agent_outputs=4, centralised=False, **sizes), NormalParamExtractor())
policy = ProbabilisticActor(
    TensorDictModule(net, [("agents", "observation")], [("agents", "loc"), ("agents", "scale")]),
    spec=env.full_action_spec_unbatched,
    in_keys=[("agents", "loc"), ("agents", "scale")],
    out_keys=[env.action_key],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    return_log_prob=True,
)
central = MultiAgentMLP(n_agent_outputs=1, centralised=True, **sizes)
critic = TensorDictModule(central, [("agents", "observation")], [("agents", "state_value")])

collector = Collector(env, policy, frames_per_batch=6000, total_frames=args.frames)
buffer = ReplayBuffer(storage=LazyTensorStorage(6000), sampler=SamplerWithoutReplacement(), batch_size=100)
loss_module = ClipPPOLoss(actor_network=policy, critic_network=critic, entropy_coeff=1e-4)
loss_module.set_keys(
    reward=env.reward_key,
    action=env.action_key,
    value=("agents", "state_value"),
    done=("agents", "done"),
    terminated=("agents", "terminated"),
)
loss_module.make_value_estimator(ValueEstimators.GAE, gamma=0.9, lmbda=0.9)
optim = torch.optim.Adam(loss_module.parameters(), 3e-4)

for data in collector:
    for flag in ("done", "terminated"):
        shape = data.get_item_shape(("next", env.reward_key))
        data.set(("next", "agents", flag), data.get(("next", flag)).unsqueeze(-1).expand(shape))
    with torch.no_grad():
        params, targets = loss_module.critic_network_params, loss_module.target_critic_network_params
        loss_module.value_estimator(data, params=params, target_params=targets)
    buffer.extend(data.reshape(-1))
    for _ in range(30 * 60):
        loss = loss_module(buffer.sample())
        (loss["loss_objective"] + loss["loss_critic"] + loss["loss_entropy"]).backward()
        optim.step()
        optim.zero_grad()
    collector.update_policy_weights_()

with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
    steps = env.rollout(100, policy, break_when_any_done=False)
print(f"Score: {steps['next', 'agents', 'episode_reward'][steps['next', 'done'].squeeze(-1)].mean().item():.2f}")
