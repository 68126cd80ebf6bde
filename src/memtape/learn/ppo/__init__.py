"""Proximal policy optimisation. `learner.py` is the place to start reading."""

from memtape.learn.ppo.learner import PPO

__all__ = ["PPO"]
