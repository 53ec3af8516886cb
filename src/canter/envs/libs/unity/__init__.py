"""A client for Unity ML-Agents."""
