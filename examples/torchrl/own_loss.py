"""Expected SARSA, as a loss of one's own with target parameters. Run it with `python`, or with `canter run`."""

import argparse

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, StepCounter, TransformedEnv, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import LossModule
from torchrl.objectives.utils import SoftUpdate, ValueEstimators, default_value_kwargs, distance_loss
from torchrl.objectives.value import TD0Estimator


class ExpectedSarsaLoss(LossModule):
    default_value_estimator = ValueEstimators.TD0

    def __init__(self, value_network, epsilon):
        super().__init__()
        self.convert_to_functional(value_network, "value_network", create_target_params=True)
        self.epsilon = epsilon

    def make_value_estimator(self, value_type, **hyperparams):
        self._value_estimator = TD0Estimator(value_network=None, **default_value_kwargs(value_type) | hyperparams)

    def forward(self, tensordict):
        with self.value_network_params.to_module(self.value_network):
            values = self.value_network(tensordict.select("observation"))["action_value"]
        with self.target_value_network_params.to_module(self.value_network), torch.no_grad():
            following = self.value_network(tensordict["next"].select("observation"))["action_value"]
        expected = torch.lerp(following.amax(-1, True), following.mean(-1, True), self.epsilon)
        target = self.value_estimator.value_estimate(tensordict, next_value=expected)
        chosen = (values * tensordict["action"]).sum(-1, True)
        return TensorDict(loss=distance_loss(chosen, target, "smooth_l1").mean())


parser = argparse.ArgumentParser()
parser.add_argument("--frames", type=int, default=64_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(200))
env.set_seed(args.seed)
policy = QValueActor(MLP(4, 2, num_cells=[64, 64], activation_class=nn.ReLU), spec=env.action_spec)
greedy = EGreedyModule(env.action_spec, eps_init=1.0, eps_end=0.05, annealing_num_steps=args.frames // 4)
loss_module = ExpectedSarsaLoss(policy, epsilon=0.05)
loss_module.make_value_estimator(ValueEstimators.TD0, gamma=0.98)
updater = SoftUpdate(loss_module, tau=0.05)
optim = torch.optim.Adam(loss_module.value_network_params.values(True, True), lr=2e-3)
collector = Collector(env, TensorDictSequential(policy, greedy), frames_per_batch=100, total_frames=args.frames)
schedule = torch.optim.lr_scheduler.LinearLR(optim, 1.0, 0.0, args.frames // 100)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(args.frames), batch_size=128)

for data in collector:
    buffer.extend(data)
    for _ in range(10):
        loss_module(buffer.sample())["loss"].backward()
        optim.step()
        optim.zero_grad()
        updater.step()
    greedy.step(data.numel())
    schedule.step()

with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
    score = sum(env.rollout(200, policy)["next", "reward"].sum().item() for _ in range(10)) / 10
print(f"Score: {score:.2f}")
