"""Runs EleutherAI's lm-evaluation-harness on a model."""
