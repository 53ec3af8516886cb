"""TorchRL's import paths and helpers, and the tools for its programs."""
