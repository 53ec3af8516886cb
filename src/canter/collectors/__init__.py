"""Batches of experience from the rollout loop: in this process, in workers, or on Ray."""

from canter.collectors.collector import Collector
from canter.collectors.evaluator import Evaluator
from canter.collectors.multi import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from canter.collectors.ray import RayCollector
from canter.data.trajectories import split_trajectories
from canter.modules import RandomPolicy
from canter.processes.remote import WorkerError

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "AsyncCollector",
    "Collector",
    "Evaluator",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "RandomPolicy",
    "RayCollector",
    "SyncDataCollector",
    "WorkerError",
    "split_trajectories",
]
