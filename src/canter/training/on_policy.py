"""The name under which the first release had A2C subclassed."""

from canter.training.algorithms.a2c import A2C as A2CTrainer

__all__ = ["A2CTrainer"]
