"""Loads a picture, a video, or the labels of a picture."""
