"""Specs, replay and datasets."""

from canter.data.agent_transitions import AgentTransitions
from canter.data.composite import Composite
from canter.data.datasets.minari import MinariExperienceReplay, read_minari
from canter.data.datasets.unity.demo import read_unity_demo
from canter.data.densify import DensifyReward
from canter.data.encoding import from_bytes, to_bytes
from canter.data.multi_step import MultiStep
from canter.data.non_tensor import NonTensor
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.frame_storage import FrameStackStorage
from canter.data.replay.list_storage import CompressedListStorage, ListStorage
from canter.data.replay.prioritized import PrioritizedSampler
from canter.data.replay.samplers import RandomSampler, SamplerWithoutReplacement
from canter.data.replay.slices import SliceSampler
from canter.data.replay.tensor_storage import LazyMemmapStorage, LazyTensorStorage
from canter.data.replay.tensordict_buffer import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    load_buffer,
)
from canter.data.specs import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded

__all__ = [
    "AgentTransitions",
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "CompressedListStorage",
    "DensifyReward",
    "FrameStackStorage",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MinariExperienceReplay",
    "MultiCategorical",
    "MultiStep",
    "NonTensor",
    "OneHot",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "RandomSampler",
    "ReplayBuffer",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorSpec",
    "Unbounded",
    "from_bytes",
    "load_buffer",
    "read_minari",
    "read_unity_demo",
    "to_bytes",
]
