"""What is timed, who takes part, and what each row of the table compares."""

from dataclasses import dataclass, field

from benchmarks.worker import Job

OURS = "jaxmodels"
TRANSFORMERS = "transformers"
GEMMA = "gemma"
LLAMA_CPP = "llama.cpp"
MACHINE = "machine"
STATIC = "static-batches"
STATIC_COMMIT = "34ba272"
"""The last release whose `generate_batch` waited for the longest reply of each batch."""
SMALL_GEMMA4 = "gemma4-quarter"
"""E2B's decoder with a quarter of each width and of the vocabulary, which keeps its weights' proportions."""


ALLOWED = "15 s"
REAL_SLOTS = "all slots"
"""Rivals that run nothing: the time that a resume may take, and a batch with no padding."""
ALLOWED_SECONDS = 15

OLDER = "older"
OLDER_TARGET = 0.8
"""jaxmodels in a second environment, and the least ratio to transformers that it should reach."""


@dataclass(frozen=True)
class Row:
    """Its ratio is the rival's time over ours. Both are names of entrants."""

    title: str
    measure: str
    rival: str
    target: float | None = None
    ours: str = OURS
    scale: float = 1.0
    """How many times the rival's work ours is."""


@dataclass(frozen=True)
class Race:
    job: Job
    rows: tuple[Row, ...]
    variants: dict[str, Job] = field(default_factory=dict)
    """How an entrant's job differs. An entrant is named after its library, with any other words after a space."""

    @property
    def entrants(self) -> list[str]:
        return list(
            dict.fromkeys(
                name for row in self.rows for name in (row.ours, row.rival) if name not in (ALLOWED, REAL_SLOTS)
            )
        )


def _tower(title: str, model: str, kind: str, size: int | tuple[int, int]) -> Race:
    job = {"work": "tower", "model": model, "dtype": "float32", "kind": kind, "size": size, "repeats": 1}
    return Race(job | ({"repeats": 3} if kind == "audio" else {}), (Row(title, "tower", TRANSFORMERS, 0.95),))


def _gemma(title: str, model: str, *more: Row) -> Race:
    rows = (
        Row(f"{title} prefill of 128 tokens, bfloat16", "prefill", TRANSFORMERS, 1.3),
        Row(f"{title} decoding, bfloat16", "decode", TRANSFORMERS, 1.1),
        Row(f"{title} decoding, int8 against bfloat16", "decode", TRANSFORMERS, 2.5, f"{OURS} int8"),
    )
    job = {"work": "reply", "model": model, "dtype": "bfloat16", "new_tokens": 12, "repeats": 2}
    return Race(job, rows + more, {f"{OURS} int8": {"quant": "int8"}, GEMMA: {"new_tokens": 2, "repeats": 1}})


def _lora(title: str, tokens: int, scored: float, target: float) -> Race:
    job = {"work": "lora", **_SMOLLM2, "tokens": tokens, "scored": scored, "repeats": 3}
    return Race(job, (Row(title, "step", TRANSFORMERS, target),))


def _tenfold(what: str, job: Job, key: str, size: int, arithmetic: float = 10) -> Race:
    """Meets its target if the time grows no faster than the arithmetic."""
    row = Row(f"10 times the {what}", "whole", f"{OURS} tenth", 1, scale=arithmetic)
    job = {"model": "shallow", "dtype": "float32", "new_tokens": 16, "repeats": 2, key: 10 * size} | job
    return Race(job, (row,), {row.rival: {key: size}})


def _tenfold_data(what: str, job: Job, key: str, size: int) -> Race:
    race = _tenfold(what, {"work": "checking", **job}, key, size)
    del race.job["model"]
    return race


def _resuming(what: str, job: Job) -> Race:
    return Race({"work": "resuming", "repeats": 2, **job}, (Row(f"Resuming on {what}", "whole", ALLOWED, 1),))


def _prefill_flops(tokens: int) -> int:
    """Counts the FLOPs of one of SmolLM2's layers: its projections, and causal attention."""
    return 2 * 3_538_944 * tokens + 2 * 576 * tokens**2


LIMITS = {"work": "limits", "repeats": 5}
_SMOLLM2 = {"model": "smollm2", "dtype": "float32"}
TOWERS = {
    "gemma3n-vision": _tower("Gemma 3n vision, 768 px", "gemma3n", "image", (768, 768)),
    "gemma3n-audio": _tower("Gemma 3n audio, 10 s", "gemma3n", "audio", 10),
    "gemma4-vision": _tower("Gemma 4 vision, 768 px", "gemma4", "image", (768, 768)),
    "gemma4-audio": _tower("Gemma 4 audio, 10 s", "gemma4", "audio", 10),
    "qwen3.5-vision": _tower("Qwen3.5 tower, 512 px", "qwen3.5-122b-a10b", "image", (512, 512)),
    "sapiens2": _tower("Sapiens2 0.4b, 1024 by 768", "sapiens2-pretrain-0.4b", "image", (1024, 768)),
}
TOWERS_TARGET = 1.1
RACES = TOWERS | {
    "unitok": Race(
        {"work": "unitok", "model": "unitok", "dtype": "float32", "kind": "image", "size": (256, 256), "repeats": 2},
        (Row("UniTok encode", "encode", MACHINE, 0.75), Row("UniTok decode", "decode", MACHINE, 0.75)),
        {MACHINE: LIMITS},
    ),
    "gemma3n-text": _gemma("Gemma 3n E2B", "gemma3n"),
    "gemma4-text": _gemma("Gemma 4 E2B", "gemma4", Row("Gemma 4 E2B decoding, bfloat16", "decode", GEMMA, 10)),
    "gemma4-int4": Race(
        {"work": "reply", "model": "gemma4", "dtype": "bfloat16", "new_tokens": 12, "repeats": 3},
        (Row("Gemma 4 E2B decoding, int4", "decode", f"{OURS} int8", 1, f"{OURS} int4"),),
        {f"{OURS} {quant}": {"quant": quant} for quant in ("int4", "int8")},
    ),
    "smollm2-text": Race(
        {"work": "reply", **_SMOLLM2, "new_tokens": 48, "repeats": 3},
        (
            Row("SmolLM2 prefill of 128 tokens, float32", "prefill", TRANSFORMERS),
            Row("SmolLM2 decoding, float32", "decode", TRANSFORMERS, 2),
            Row("SmolLM2 decoding, float32", "decode", f"{LLAMA_CPP} F32", 1),
            Row("SmolLM2 decoding, int8", "decode", f"{LLAMA_CPP} Q8_0", 1, f"{OURS} int8"),
        ),
        {f"{OURS} int8": {"quant": "int8"}} | {f"{LLAMA_CPP} {each}": {"type": each} for each in ("F32", "Q8_0")},
    ),
    "smollm2-batching": Race(
        {"work": "mixed_lengths", **_SMOLLM2, "requests": 64, "lengths": (8, 256), "slots": 8, "repeats": 1},
        (
            Row("SmolLM2, 64 replies of 8 to 256 tokens in 8 slots", "whole", STATIC, 1.5),
            Row("SmolLM2, 64 replies of 8 to 256 tokens in 8 slots", "whole", f"{LLAMA_CPP} F32"),
        ),
        {f"{LLAMA_CPP} F32": {"type": "F32"}},
    ),
    "smollm2-lora": _lora("SmolLM2 LoRA step, 512 tokens of plain text", 512, 1, 1.3),
    "smollm2-chat": _lora("SmolLM2 LoRA step, a chat of 512 tokens with a quarter scored", 512, 0.25, 1.5),
    "smollm2-long-chat": _lora("SmolLM2 LoRA step, a chat of 2,048 tokens with a quarter scored", 2048, 0.25, 1.5),
    "gemma4-scored": Race(
        {"work": "lora", "model": SMALL_GEMMA4, "dtype": "float32", "tokens": 2048, "scored": 0.1, "repeats": 3},
        (Row("Gemma 4 of E2B's proportions, LoRA step with a tenth scored", "step", f"{OURS} all scored", 2.2),),
        {f"{OURS} all scored": {"scored": 1}},
    ),
    "smollm2-start": Race(
        {"work": "start", "model": "smollm2", "repeats": 2},
        (Row("Second start of `generate`, to the first token", "start", TRANSFORMERS, 1),),
    ),
    "choices": Race(
        {"work": "evaluation", "task": "multiple-choice", **_SMOLLM2, "tokens": 512, "rows": 2, "repeats": 1},
        (Row("Four choices, against four readings of the context", "whole", f"{OURS} reading", 2, scale=4),),
        {f"{OURS} reading": {"work": "growth", "new_tokens": 1}},
    ),
    "long-prompt": _tenfold(
        "prompt: 16,000 tokens",
        {"work": "growth", "rows": 1, "repeats": 1},
        "tokens",
        1600,
        _prefill_flops(16_000) / _prefill_flops(1600),
    ),
    "large-batch": _tenfold("batch: 40 prompts", {"work": "growth", "tokens": 128}, "rows", 4),
    "large-data": _tenfold(
        "data set: 80 rows", {"work": "evaluation", "task": "perplexity", "tokens": 100, "repeats": 1}, "rows", 8
    ),
    "resume-text": _resuming("a million rows of text", {"rows": 1_000_000, "plain": True}),
    "resume-photos": _resuming("20,000 photos", {"photos": 20_000}),
    "workers": Race(
        {"work": "loading", "photos": 56, "size": (4000, 3000), "workers": 2, "repeats": 2},
        (Row("Loading 56 photos of 12 MP with two workers", "whole", f"{OURS} one worker", 1.7),),
        {f"{OURS} one worker": {"workers": 1}},
    ),
    "packing": Race(
        {"work": "loading", "photos": 100, "rows": 100, "repeats": 1},
        (Row("Real token slots, in a mix of short text and photos", "whole", REAL_SLOTS, 0.9),),
    ),
    "many-rows": _tenfold_data("rows to check: 10,000", {}, "rows", 1000),
    "many-turns": _tenfold_data("turns to check: 500", {"rows": 20}, "exchanges", 25),
}
