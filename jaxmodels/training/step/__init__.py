"""One optimiser step: its arithmetic, how it is sharded and compiled, and what it costs."""
