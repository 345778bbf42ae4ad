"""Reinforcement learning: GSPO on rollouts from the engine."""

from looplm.rl.trainer import Summary, reinforce

__all__ = ["Summary", "reinforce"]
