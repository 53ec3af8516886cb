"""Activations by name."""

from torch import nn

__all__ = ["ACTIVATIONS"]

ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "tanh": nn.Tanh}
