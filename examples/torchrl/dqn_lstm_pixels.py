"""DQN with an LSTM, on pixels. Run it with `python`, or with `canter run`."""

import argparse

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import (
    Compose,
    ExplorationType,
    GrayScale,
    GymWrapper,
    InitTracker,
    ToTensorImage,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, ConvNet, EGreedyModule, LSTMModule, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate


class Catch(gymnasium.Env):
    """Move a paddle under a ball, which is seen for only two of its seven steps. A catch pays 1, a miss -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 10, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def screen(self):
        cells = np.zeros((8, 5, 3), np.uint8)
        cells[7, self.paddle] = 255
        if self.height < 2:
            cells[self.height, self.ball] = 255
        return cells.repeat(2, 0).repeat(2, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 0, self.np_random.integers(5, size=2)
        return self.screen(), {}

    def step(self, action):
        self.height, self.paddle = self.height + 1, min(max(self.paddle + int(action) - 1, 0), 4)
        landed = self.height == 7
        return self.screen(), landed * (1.0 if self.paddle == self.ball else -1.0), landed, False, {}


parser = argparse.ArgumentParser()
parser.add_argument("--frames", type=int, default=28_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

env = TransformedEnv(GymWrapper(Catch(), from_pixels=True), Compose(ToTensorImage(), GrayScale(), InitTracker()))
env.set_seed(args.seed)
features = ConvNet(num_cells=[8], kernel_sizes=[2], strides=[2], activation_class=nn.ReLU)
lstm = LSTMModule(input_size=320, hidden_size=48, in_key="embed", out_key="embed")
env.append_transform(lstm.make_tensordict_primer())
policy = Seq(
    Mod(features, ["pixels"], ["embed"]),
    lstm,
    Mod(MLP(out_features=3, num_cells=[48], activation_class=nn.ReLU), ["embed"], ["action_value"]),
    QValueModule(spec=env.action_spec),
)
policy(env.reset())
greedy = EGreedyModule(env.action_spec, eps_init=1.0, eps_end=0.05, annealing_num_steps=args.frames // 2)

loss_module = DQNLoss(policy, action_space=env.action_spec, delay_value=True)
loss_module.make_value_estimator(gamma=0.9)
updater = SoftUpdate(loss_module, eps=0.95)
optim = torch.optim.Adam(policy.parameters(), lr=3e-3)
collector = Collector(env, Seq(policy, greedy), frames_per_batch=70, total_frames=args.frames)
buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(2000), batch_size=16)

for data in collector:
    buffer.extend(data.reshape(10, 7))
    for _ in range(5):
        loss_module(buffer.sample())["loss"].backward()
        optim.step()
        optim.zero_grad()
        updater.step()
    greedy.step(data.numel())

with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
    score = env.rollout(700, policy, break_when_any_done=False)["next", "reward"].sum().item() / 100
print(f"Score: {score:.2f}")
