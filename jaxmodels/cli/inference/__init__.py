"""The commands that run a model on the user's inputs."""
