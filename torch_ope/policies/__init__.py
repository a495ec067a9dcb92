"""Policies: what they are, how they are loaded, and whether they fit a log."""
