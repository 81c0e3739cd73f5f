"""A loaded model, as the commands, evaluation and the public `Model` use it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import load_module
from jaxmodels.compilation_cache import use_persistent_cache
from jaxmodels.errors import InputError, first_few
from jaxmodels.inference.engine import Engine, Event
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.replies.parser import ReplyParser
from jaxmodels.inference.replies.syntax import Syntax, syntax_of
from jaxmodels.inference.requests import Conversation, Request, messages_of, tools_of, with_system
from jaxmodels.inference.session import DecodeSession, check_prompt
from jaxmodels.inference.settings import MAX_NEW_TOKENS_WITH_REASONING, GenerationSettings
from jaxmodels.inference.towers import default_batch_size, run_frames
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.prompt import Prompt, PromptBuilder, content_parts
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.layers.specs import Quant
from jaxmodels.parallel.sharding import ONE_DEVICE, Devices
from jaxmodels.progress import progress


class Runner:
    """Holds a module on its devices, with the checkpoint's tokenizer and processor.

    Methods that take `Media` get them from `prepare_media`, and run them `batch_size` at a time, or with 0 as many as
    suit the devices. A method that the family or the loaded parts cannot serve raises `InputError`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: np.dtype,
        parts: Collection[str] | None = None,
        devices: Devices = ONE_DEVICE,
        quant: Quant | None = None,
        max_image_tokens: int | None = None,
    ) -> None:
        self.quant = checkpoint.choose_quant(quant)
        self.max_image_tokens = max_image_tokens
        self.checkpoint = checkpoint
        self.devices = devices
        self.parts = tuple(parts or checkpoint.parts)
        for part in self.parts:
            checkpoint.require(part)
        self.processor = checkpoint.processor(self.parts)
        if max_image_tokens is not None:
            self.require("image")
            self.processor.set_max_image_tokens(max_image_tokens)
        use_persistent_cache()
        # Asking for "clamp" or "fake" by name is the way to get a GGUF or MLX file's weights as floats.
        self.keep_quantized = quant not in ("clamp", "fake")
        self.module = load_module(
            checkpoint, self.parts, dtype, devices.mesh, self.quant, keep_quantized=self.keep_quantized
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    def require(self, *uses: str) -> None:
        for part in self.checkpoint.parts_for(*uses):
            if part not in self.parts:
                raise InputError(f"The {part} part was not loaded. Add it to `parts`.")

    def batch_size(self, wanted: int | None) -> int:
        return wanted or default_batch_size(self.devices)

    def prepare_media(self, kind: str, source: Any) -> Media:
        self.require(kind)
        return self.processor.text(source, self.tokenizer) if kind == "text" else self.processor.prepare(kind, source)

    def embed(self, media: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        pairs = zip(media, run_frames(self.module, media, self.devices, batch=batch_size), strict=True)
        return [np.concatenate(frames[:, : item.soft_tokens]).astype(np.float32) for item, frames in pairs]

    # Language models

    def prompt(
        self,
        conversation: Conversation,
        raw: bool = False,
        request: Request | None = None,
        *,
        await_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        request = request or {}
        if unknown := request.keys() - Request.__annotations__.keys():
            raise TypeError(f"Unknown option {', '.join(unknown)}. Choose from {', '.join(Request.__annotations__)}.")
        messages = with_system(messages_of(conversation, request), request.get("system"))
        variables = {**({"tools": tools} if (tools := tools_of(request)) else {}), **(variables or {})}
        kinds = {part["type"] for message in messages for part in content_parts(message)} - {"text"}
        self.require("generate", *kinds)
        builder = PromptBuilder(self.tokenizer, self.processor)
        if (thinking := request.get("thinking")) is not None and raw:
            raise InputError(
                "Thinking is a switch of the chat template, which a raw prompt skips. Give one of the two."
            )
        if raw and (variables.get("tools") or any(message.get("tool_calls") for message in messages)):
            raise InputError("Tools need the chat template, which a raw prompt skips. Leave out --raw.")
        if raw and request.get("system"):
            raise InputError("A system prompt needs the chat template, which a raw prompt skips. Leave out --raw.")
        if raw:
            return builder.raw(messages)
        if thinking is None and builder.template.can_think:
            thinking = self._default_thinking
        return builder.chat(messages, await_reply=await_reply, thinking=thinking, variables=variables)

    @cached_property
    def _default_thinking(self) -> bool | None:
        return self.checkpoint.default_thinking

    @cached_property
    def has_own_limit(self) -> bool:
        """Whether the checkpoint says how long a reply may be."""
        return "max_new_tokens" in self.checkpoint.sidecars.generation_settings()

    @cached_property
    def generation_defaults(self) -> GenerationSettings:
        self.require("generate")
        config = self.checkpoint.sidecars.generation_settings()
        return GenerationSettings.read(config, self.module.decoder_config.vocab_size)

    def job(self, prompt: Prompt, request: Request, number: int = 0, syntax: Syntax | None = None) -> Generation:
        """Checks the prompt and the options, and returns a job for an `Engine`. `number` seeds its sampling."""
        settings = self.generation_defaults.updated(request)
        tools = tools_of(request)
        check_prompt(self.module, prompt, room=1)
        syntax = syntax or syntax_of(self.tokenizer, has_tools=bool(tools))
        parser = ReplyParser(self.tokenizer, syntax, prompt.token_ids, settings.stop, tools)
        is_limited = request.get("max_new_tokens") or self.has_own_limit
        if not is_limited and (parser.opens_thought or request.get("thinking", self._default_thinking)):
            settings = replace(settings, max_new_tokens=MAX_NEW_TOKENS_WITH_REASONING)
        return Generation(prompt, settings, parser, self.module.decoder_config.max_position_embeddings, number)

    def engine(self, slots: int) -> Engine:
        return Engine(self.module, self.devices, self.checkpoint.stop_ids, slots)

    def session(self, rows: int) -> DecodeSession:
        return DecodeSession(self.module, rows, self.devices)

    def stream(self, conversation: Conversation, raw: bool, request: Request) -> Iterator[Event]:
        """Answers one prompt, token by token."""
        job = self.job(self.prompt(conversation, raw, request), request)
        return self.engine(1).run([job])

    def replies(self, jobs: Iterable[Generation], count: int, slots: int, label: str = "Generating") -> list[Reply]:
        """Runs `count` jobs, `slots` at a time, and returns their replies in order."""
        replies = []

        def started(job: Generation) -> Generation:
            replies.append(job.reply)
            return job

        with progress(label, count, "reply") as bar:
            for _ in self.engine(min(slots, count)).finish(map(started, jobs)):
                bar.update()
        return replies

    # Sapiens2

    @property
    def classes(self) -> tuple[str, ...]:
        self.require("segment")
        return self.module.config.head.classes

    def segmentation_logits(self, pictures: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        self.require("segment")
        return self._run("__call__", pictures, batch_size)

    def head_outputs(self, pictures: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        self.require("predict")
        return self._run("__call__", pictures, batch_size)

    # Image tokenizers

    def encode(self, pictures: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        self.require("encode")
        return self._run("encode", pictures, batch_size)

    def reconstruct(self, codes: Sequence[np.ndarray], batch_size: int = 0) -> list[np.ndarray]:
        self.require("decode")
        return self._run("reconstruct", [Media("codes", (each[None],)) for each in codes], batch_size)

    def embed_codes(self, codes: Sequence[np.ndarray], batch_size: int = 0) -> list[np.ndarray]:
        return self._run("embed_codes", [Media("codes", (each[None],)) for each in codes], batch_size)

    def checked_codes(self, codes: np.ndarray) -> np.ndarray:
        self.require("decode")
        codes = np.asarray(codes)
        sizes = self.module.config.quantizer
        if (
            codes.ndim != 2
            or len(codes) != sizes.codebooks
            or not 0 < math.isqrt(codes.shape[1]) ** 2 == codes.shape[1]
        ):
            raise InputError(
                f"The codes have shape {list(codes.shape)}. Give [{sizes.codebooks}, tokens] as `encode` does, "
                "where the tokens fill a square, as 256 do."
            )
        if codes.dtype.kind not in "iu":
            raise InputError(f"The codes are {codes.dtype}. Give integers, as `encode` does.")
        if codes.min() < 0 or codes.max() >= sizes.codebook_size:
            raise InputError(
                f"The codes run from {codes.min()} to {codes.max()}, and this model's from 0 to "
                f"{sizes.codebook_size - 1}. Give its own codes, with no offset between codebooks."
            )
        return codes.astype(np.int32)

    def embed_labels(self, labels: Sequence[str], template: str) -> np.ndarray:
        self.require("classify")
        if isinstance(labels, str) or not 2 <= len(set(labels)) == len(labels) or not all(map(str.strip, labels)):
            raise InputError("Give two or more different labels, none of them empty.")
        if "{}" not in template:
            raise InputError(f"The template '{template}' has no place for the label. Put {{}} in it.")
        tokenizer = self.checkpoint.tokenizer
        if unknown := [label for label in labels if tokenizer.knows_none_of(label.lower())]:
            raise InputError(
                f"The model has no word for {first_few(unknown)}, so its probability would mean nothing. Give labels "
                f"from the words in {tokenizer.file}."
            )
        return np.stack(self.embed([self.prepare_media("text", template.replace("{}", label)) for label in labels]))

    def rank_labels(self, embedding: np.ndarray, labels: Sequence[str], of_labels: np.ndarray) -> dict[str, float]:
        """Returns each label's probability, the likeliest first, from the picture's and the labels' embeddings."""
        logits = math.exp(self.module.logit_scale[...]) * (of_labels @ embedding).astype(np.float64)
        weights = np.exp(logits - logits.max())
        return {labels[index]: float(weights[index] / weights.sum()) for index in np.argsort(-logits, kind="stable")}

    def _run(self, method: str, media: Sequence[Media], batch_size: int) -> list[np.ndarray]:
        return [frames[0] for frames in run_frames(self.module, media, self.devices, method, batch_size)]
