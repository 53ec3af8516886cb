"""Unity ML-Agents' recordings, and the messages that they share with a running scene."""
