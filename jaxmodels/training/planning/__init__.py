"""`jaxmodels plan`: compiling the training step for a TPU slice or for GPUs, on a machine that has none."""
