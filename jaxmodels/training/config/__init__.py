"""The settings of a run. Each is stated once, with its type, bounds, default and help, and imports no JAX.

`training.py` has `TrainingConfig` and its sections, `objectives.py` each objective's own, and `base.py` the machinery.
"""
