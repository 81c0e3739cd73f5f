"""Making an int8 checkpoint: calibration, the report of what it costs, and writing."""
