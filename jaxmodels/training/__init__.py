"""Fine-tuning: data, the step, checkpoints, and planning for TPUs."""
