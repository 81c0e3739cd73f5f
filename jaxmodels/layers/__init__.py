"""The building blocks that every family shares."""
