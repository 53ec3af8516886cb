"""What a run keeps on disk: its folder, configuration and checkpoints, and what opening them may call."""
