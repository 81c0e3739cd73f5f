"""Orders, packs and pads examples into batches."""
