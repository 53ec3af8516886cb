"""PPO on CartPole, from the parts. With `torchrl` in place of `canter` in the imports, it runs on TorchRL."""

import torch
from tensordict.nn import TensorDictModule

from canter.collectors import Collector
from canter.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from canter.envs import Compose, GymEnv, RewardSum, StepCounter, TransformedEnv
from canter.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE

device = "cuda" if torch.cuda.is_available() else "cpu"
env = TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(), RewardSum()))
env.set_seed(0)
actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), in_keys=["observation"], out_keys=["logits"]),
    in_keys=["logits"],
    spec=env.action_spec,
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])
advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic, average_gae=True)
loss = ClipPPOLoss(actor, critic, entropy_coeff=0.001).to(device)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
buffer = ReplayBuffer(
    storage=LazyTensorStorage(512, device=device), sampler=SamplerWithoutReplacement(), batch_size=128
)

returns = []
for batch in Collector(env, actor, frames_per_batch=512, total_frames=5120, device=device):
    with torch.no_grad():
        buffer.extend(advantage(batch))
    for _ in range(6):
        for sample in buffer:
            terms = loss(sample)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            optimizer.step()
    returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
    print(f"mean of the last 5 returns: {sum(returns[-5:]) / 5:.0f}")
