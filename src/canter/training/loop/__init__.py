"""The loops that hand batches to learners, and the driver that logs, saves and evaluates any of them."""
