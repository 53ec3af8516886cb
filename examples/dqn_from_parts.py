"""DQN on CartPole, from the parts. With `torchrl` in place of `canter` in the imports, it runs on TorchRL."""

import torch
from tensordict.nn import TensorDictSequential

from canter.collectors import Collector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import GymEnv, RewardSum, TransformedEnv
from canter.modules import MLP, EGreedyModule, QValueActor
from canter.objectives import DQNLoss, SoftUpdate

device = "cuda" if torch.cuda.is_available() else "cpu"
env = TransformedEnv(GymEnv("CartPole-v1"), RewardSum())
env.set_seed(0)
network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
exploration = EGreedyModule(env.action_spec, eps_init=1.0, eps_end=0.05, annealing_num_steps=2000)
loss = DQNLoss(actor, action_space=env.action_spec, delay_value=True, double_dqn=True).to(device)
loss.make_value_estimator(gamma=0.98)
target = SoftUpdate(loss, eps=0.9)
optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000, device=device), batch_size=128)

returns = []
policy = TensorDictSequential(actor, exploration).to(device)
for batch in Collector(env, policy, frames_per_batch=200, total_frames=5000, init_random_frames=400, device=device):
    buffer.extend(batch)
    for _ in range(40):
        optimizer.zero_grad()
        loss(buffer.sample())["loss"].backward()
        optimizer.step()
        target.step()
    exploration.step(batch.numel())
    returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
    print(f"mean of the last 5 returns: {sum(returns[-5:]) / 5:.0f}")
