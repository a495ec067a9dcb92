"""A small PPO run on CartPole that ships with the package, made by `scripts/make_demo_run.py`."""

from pathlib import Path

ENV = "CartPole-v1"
RUN = Path(__file__).parent / "run"
