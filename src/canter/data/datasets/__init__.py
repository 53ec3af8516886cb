"""Transitions that others recorded: Minari's datasets, and Unity's demonstrations."""
