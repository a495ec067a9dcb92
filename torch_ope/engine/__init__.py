"""The stages of an evaluation, in order."""
