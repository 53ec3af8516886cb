"""Whole training runs beside Stable-Baselines3, SBX and RLtools, under equal settings, on one core."""
