"""Joins logs, policies and features, and returns plain results."""
