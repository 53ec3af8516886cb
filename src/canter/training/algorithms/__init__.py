"""One file for each algorithm: its networks, its loss and its update. None knows of envs, folders or logs."""
