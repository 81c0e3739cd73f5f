"""Comparing a model with transformers, part by part and layer by layer."""
