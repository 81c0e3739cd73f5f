"""The commands that train a model, or plan to."""
