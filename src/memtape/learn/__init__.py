"""Advantages, minibatches and PPO."""
