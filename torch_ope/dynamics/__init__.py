"""Transition models: their training, and rollouts in them."""
