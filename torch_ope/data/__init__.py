"""Logged transitions: their validation, their files, and their collection from Gymnasium."""
