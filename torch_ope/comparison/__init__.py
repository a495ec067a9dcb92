"""Sweeps over representations, and the recommendation of one from the log alone."""
