"""Training by name: agents, sources, algorithms, loops, runs and tools."""
