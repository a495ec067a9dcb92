"""Policies: the protocol, the checkpoint loaders, and the discovery of a run's checkpoints."""
