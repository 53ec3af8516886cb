"""Batches of experience from the rollout loop: in this process, in workers, or on Ray."""

from canter.collectors.collector import Collector
from canter.collectors.multi import MultiAsyncCollector, MultiSyncCollector
from canter.collectors.ray import RayCollector
from canter.processes.remote import WorkerError

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "RayCollector",
    "SyncDataCollector",
    "WorkerError",
]
