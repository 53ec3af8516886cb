"""PPO on MuJoCo, with a logger and a video. Run it with `python`, or with `canter run`."""

import argparse
import os

os.environ.setdefault("MUJOCO_GL", "osmesa")

import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl._utils import timeit
from torchrl.collectors import Collector
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import SamplerWithoutReplacement
from torchrl.data.replay_buffers.storages import LazyTensorStorage
from torchrl.envs import (
    ClipTransform,
    Compose,
    DoubleToFloat,
    ExplorationType,
    ObservationNorm,
    RewardSum,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.envs.libs.gym import GymEnv, set_gym_backend
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, group_optimizers
from torchrl.objectives.value.advantages import GAE
from torchrl.record import CSVLogger, VideoRecorder
from torchrl.record.loggers import generate_exp_name

parser = argparse.ArgumentParser()
parser.add_argument("--frames", type=int, default=40_960)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)
logger = CSVLogger(generate_exp_name("PPO", "InvertedPendulum"), log_dir="logs")


def make_env(transform, **options):
    with set_gym_backend("gymnasium"):
        return TransformedEnv(GymEnv("InvertedPendulum-v5", **options), transform)


norm = ObservationNorm(in_keys=["observation"], standard_normal=True)
clip = ClipTransform(in_keys=["observation"], low=-10, high=10)
env = make_env(Compose(DoubleToFloat(), norm, clip, RewardSum(), StepCounter(200)))
env.set_seed(args.seed)
norm.init_stats(500)

spec = env.action_spec
means = nn.Sequential(MLP(4, 1, num_cells=[64, 64]), AddStateIndependentNormalScale(1))
actor = ProbabilisticActor(
    TensorDictModule(means, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    return_log_prob=True,
    default_interaction_type=ExplorationType.RANDOM,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])

collector = Collector(env, actor, frames_per_batch=2048, total_frames=args.frames)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(2048), sampler=SamplerWithoutReplacement(), batch_size=64)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
loss_module = ClipPPOLoss(actor, critic, entropy_coeff=0.0, critic_coeff=0.25, normalize_advantage=True)
optim = group_optimizers(torch.optim.Adam(actor.parameters(), 1e-3), torch.optim.Adam(critic.parameters(), 1e-3))

for i, data in enumerate(collector, 1):
    with timeit("training"):
        with torch.no_grad():
            buffer.extend(advantage(data).reshape(-1))
        for _ in range(10):
            for batch in buffer:
                loss = loss_module(batch)
                (loss["loss_objective"] + loss["loss_critic"] + loss["loss_entropy"]).backward()
                optim.step()
                optim.zero_grad(set_to_none=True)
    returns = data["next", "episode_reward"][data["next", "done"]]
    logger.log_metrics({"train/reward": returns.mean().item(), **timeit.todict(prefix="time")}, i * 2048)
collector.shutdown()

test_env = make_env(env.transform.clone())
film_env = make_env(env.transform.clone(), from_pixels=True, pixels_only=False, width=64, height=64)
film_env.insert_transform(0, VideoRecorder(logger, tag="rendering", in_keys=["pixels"]))
with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
    score = sum(test_env.rollout(200, actor)["next", "reward"].sum().item() for _ in range(5)) / 5
    film_env.rollout(20, actor)
film_env.apply(lambda part: part.dump() if isinstance(part, VideoRecorder) else None)
if not film_env.is_closed:
    film_env.close()
print(f"Score: {score:.2f}")
