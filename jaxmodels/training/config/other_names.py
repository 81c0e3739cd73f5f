"""What other trainers call our settings, so that a refusal of their name can point to ours."""

import difflib
from collections.abc import Collection

# The names of transformers, TRL, PEFT, axolotl, LLaMA-Factory and mlx-lm.
_THEIR_NAMES = {
    "ckpt": ("model", "model_name", "model_name_or_path", "base_model", "checkpoint"),
    "data": ("dataset", "datasets", "dataset_name", "train_dataset", "train_file"),
    "validation_data": ("eval_dataset", "eval_data", "val_data", "validation_file", "test_datasets"),
    "validation_split": ("val_set_size", "val_size"),
    "out": ("output", "output_dir", "adapter_path"),
    "resume": ("resume_from_checkpoint",),
    "steps": ("max_steps", "iters", "num_steps"),
    "epochs": ("num_epochs", "num_train_epochs"),
    "learning_rate": ("lr",),
    "schedule": ("lr_scheduler", "lr_scheduler_type"),
    "warmup_steps": ("warmup_ratio",),
    "max_grad_norm": ("grad_clip", "gradient_clipping"),
    "batch_size": ("per_device_train_batch_size", "micro_batch_size", "train_batch_size", "global_batch_size"),
    "accumulate": ("gradient_accumulation_steps", "grad_accumulation_steps"),
    "sequence_length": ("max_length", "max_seq_length", "sequence_len", "cutoff_len"),
    "pack": ("packing", "sample_packing"),
    "lora_rank": ("lora_r", "r", "rank"),
    "lora_targets": ("target_modules", "lora_target_modules", "lora_target"),
    "dtype": ("bf16", "fp16", "torch_dtype"),
    "quant": ("load_in_4bit", "load_in_8bit", "quantization_bit"),
    "remat": ("gradient_checkpointing", "grad_checkpoint"),
    "save_every": ("save_steps",),
    "keep": ("save_total_limit",),
    "validate_every": ("eval_steps", "steps_per_eval"),
    "stop_early": ("early_stopping_patience", "early_stopping"),
    "mix": ("interleave_probs",),
    "stream": ("streaming",),
}
_DIFFERENCES = {
    "batch_size": "which counts a whole step's rows, over all devices and micro-batches",
    "accumulate": "which splits the batch and does not multiply it",
}


def our_keyword_for(unknown: str, known: Collection[str]) -> str | None:
    """Returns the keyword that another trainer's name or a misspelling stands for."""
    ours = next((keyword for keyword, names in _THEIR_NAMES.items() if unknown in names), None)
    return ours or next(iter(difflib.get_close_matches(unknown, known, n=1, cutoff=0.75)), None)


def pointer(keyword: str, spelling: str) -> str:
    """Words the cure. `spelling` is the keyword as the user must write it."""
    difference = _DIFFERENCES.get(keyword)
    return f"Use {spelling}, {difference}." if difference else f"Use {spelling}."
