"""Fine-tuning: a config and an objective are prepared into a step, which the `Trainer` runs and `plan` compiles."""
