"""Estimate what each RL checkpoint would earn, from logged transitions alone."""

import lazy_loader

__version__ = "0.4.0"

# The names in `__init__.pyi` load on first use, so that `torch-ope --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
