"""The tasks that score a model on the user's own rows."""
