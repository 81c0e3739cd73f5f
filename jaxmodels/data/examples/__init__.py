"""Turns a row into what a model reads, with its targets marked."""
