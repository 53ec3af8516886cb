"""Each algorithm's settings as a dataclass. Nothing here imports torch."""
