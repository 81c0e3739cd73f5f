"""Running a loaded model under jit."""
