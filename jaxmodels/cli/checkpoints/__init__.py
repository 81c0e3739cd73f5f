"""The commands that list, inspect and write checkpoints."""
