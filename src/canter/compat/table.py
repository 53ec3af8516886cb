"""Where TorchRL 0.15's names are in Canter, and what to use for some that are not. Nothing here imports torch."""

# Each area's deeper paths. Any of them has every name of its area.
_DEEPER = {
    "data": "datasets datasets.minari_data postprocs postprocs.postprocs tensor_specs replay_buffers "
    "replay_buffers.replay_buffers replay_buffers.samplers replay_buffers.storages",
    "envs": "batched_envs common env_creator utils libs libs.dm_control libs.envpool libs.gym libs.isaac_lab "
    "libs.pettingzoo libs.unity_mlagents libs.vmas transforms transforms.gym_transforms transforms.rb_transforms "
    "transforms.transforms",
    "modules": "distributions distributions.continuous distributions.discrete models models.batchrenorm models.models "
    "models.multiagent tensordict_module tensordict_module.actors tensordict_module.common "
    "tensordict_module.exploration tensordict_module.rnn tensordict_module.sequence",
    "objectives": "a2c common cql crossq ddpg deprecated dqn iql multiagent multiagent.qmixer ppo redq reinforce sac "
    "td3 td3_bc tqc utils value value.advantages value.functional",
    "collectors": "collectors distributed distributed.ray utils",
    "record": "loggers loggers.common loggers.csv loggers.tensorboard loggers.utils loggers.wandb recorder",
    "_utils": "",
    "trainers": "helpers helpers.models",
}
PATHS = {".".join(filter(None, (area, path))) for area, deeper in _DEEPER.items() for path in ("", *deeper.split())}

# The modules of Canter whose `__all__` each area has.
SOURCES = {
    "": ["compat.utilities"],
    "data": ["data", "compat.spaces"],
    "envs": ["envs", "compat.leaf_specs"],
    "modules": ["modules"],
    "objectives": ["objectives", "objectives.value"],
    "collectors": ["collectors"],
    "record": ["record"],
    "_utils": ["compat.utilities"],
    "trainers": ["compat.activations"],
}

_INSTEAD = {
    "canter.train and its run folder": "trainers checkpoint render Trainer",
    "canter.llm, which has keys of its own": "llm",
    "MinariExperienceReplay": "d4rl D4RLExperienceReplay",
    "ClipPPOLoss": "PPOLoss KLPENPPOLoss",
    "QuantileDQNLoss": "DistributionalDQNLoss",
    "VecNorm": "VecNormV2",
    "ExcludeTransform": "SelectTransform",
    "a function in a Compose": "DTypeCastTransform FlattenObservation SqueezeTransform PermuteTransform CenterCrop",
    "env.to": "DeviceCastTransform",
    "a Transform around your own encoder": "R3MTransform VIPTransform VC1Transform",
    "LazyTensorStorage": "TensorStorage",
    "a buffer without writer=, which overwrites its oldest rows": "writers RoundRobinWriter TensorDictRoundRobinWriter",
    "MultiCategorical": "MultiOneHot",
    "Unbounded": "UnboundedContinuous UnboundedDiscrete",
    "ProbabilisticActor, or tensordict.nn's own": "SafeProbabilisticModule SafeProbabilisticTensorDictSequential",
    "TanhNormal": "TruncatedNormal",
    "each module's make_tensordict_primer": "get_primers_from_module",
    "RayCollector": "DistributedCollector RPCCollector",
    "CSVLogger, TensorboardLogger or WandbLogger": "mlflow trackio MLFlowLogger TrackioLogger",
    "group_map as a dict": "MarlGroupMapType",
}
INSTEAD = {name: advice for advice, names in _INSTEAD.items() for name in names.split()}
