"""Matrix weights: the one projection and the embeddings, with weight types, clip ranges and LoRA."""
