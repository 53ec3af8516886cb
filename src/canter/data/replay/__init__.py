"""Replay: a buffer is a storage, which holds rows in a ring of slots, and a sampler, which picks slots."""
