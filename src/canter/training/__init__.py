"""Whole training runs: settings, trainers and run folders. Importing it does not import torch."""
