"""From what the user names or passes to envs, datasets and prompts, and the buffers that batches are drawn from."""
