"""Estimators: each turns rows of features into a value."""
