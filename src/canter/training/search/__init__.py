"""Searching for an algorithm's best settings on a task."""
