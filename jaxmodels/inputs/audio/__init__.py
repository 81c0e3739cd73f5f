"""Loads a clip, and computes its spectrogram."""
