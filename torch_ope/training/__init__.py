"""Objectives, and the one loop that trains the feature network and the transition model."""
