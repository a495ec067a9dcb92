"""Stable-Baselines3 and sb3-contrib agents, with their normalisers and wrappers."""
