"""SAC with an optimiser for each term, and prefetching. Run it with `python`, or with `canter run`."""

import argparse

import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn, optim
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, EnvCreator, GymEnv, InitTracker, ParallelEnv, RewardSum, TransformedEnv
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.modules.distributions import TanhNormal
from torchrl.objectives import SoftUpdate, group_optimizers
from torchrl.objectives.sac import SACLoss


def make_env():
    envs = ParallelEnv(1, EnvCreator(lambda: GymEnv("Pendulum-v1")), serial_for_single=True)
    return TransformedEnv(envs, Compose(InitTracker(), RewardSum()))


def main(frames, seed):
    torch.manual_seed(seed)
    env, test_env = make_env(), make_env()
    spec = env.action_spec_unbatched
    layers = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    net = nn.Sequential(MLP(out_features=2, **layers), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        default_interaction_type=InteractionType.RANDOM,
    )
    critic = ValueOperator(MLP(out_features=1, **layers), in_keys=["action", "observation"])
    with torch.no_grad():
        critic(actor(env.fake_tensordict()))

    loss_module = SACLoss(actor, critic, loss_function="l2", delay_actor=False, alpha_init=0.2)
    loss_module.make_value_estimator(gamma=0.98)
    updater = SoftUpdate(loss_module, eps=0.99)
    optimizer = group_optimizers(
        optim.Adam(loss_module.actor_network_params.flatten_keys().values(), lr=2e-3),
        optim.Adam(loss_module.qvalue_network_params.flatten_keys().values(), lr=2e-3),
        optim.Adam([loss_module.log_alpha], lr=1e-3),
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(frames), batch_size=128, prefetch=3, pin_memory=False)
    collector = Collector(env, actor, frames_per_batch=100, total_frames=frames, init_random_frames=500)
    collector.set_seed(seed)

    for data in collector:
        buffer.extend(data.reshape(-1))
        for _ in range(data.numel() if len(buffer) >= 500 else 0):
            loss = loss_module(buffer.sample())
            (loss["loss_actor"] + loss["loss_qvalue"] + loss["loss_alpha"]).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            updater.step()
        collector.update_policy_weights_()
    collector.shutdown()

    test_env.set_seed(seed + 1000)
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        score = sum(test_env.rollout(200, actor)["next", "reward"].sum().item() for _ in range(10)) / 10
    print(f"Score: {score:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
