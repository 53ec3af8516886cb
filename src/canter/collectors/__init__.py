"""Batches of experience from the rollout loop."""

from canter.collectors.collector import Collector

SyncDataCollector = Collector

__all__ = ["Collector", "SyncDataCollector"]
