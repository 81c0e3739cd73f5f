"""A loaded model, as the commands, evaluation and the public `Model` use it.

What is particular to Sapiens2 is in `heads/`, and what is particular to UniTok in `unitok.py`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import load_module
from jaxmodels.compilation_cache import use_persistent_cache
from jaxmodels.errors import InputError
from jaxmodels.inference.conversation import ContinuingBuilder, with_renderable_system
from jaxmodels.inference.engine import Engine, Event
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.options import MAX_NEW_TOKENS_WITH_REASONING
from jaxmodels.inference.prefix_cache import FEW_PREFIXES, MANY_PREFIXES, PrefixCache
from jaxmodels.inference.replies.parser import ReplyParser
from jaxmodels.inference.replies.syntax import Syntax, syntax_of
from jaxmodels.inference.requests import Conversation, Request, messages_of, tools_of, with_system
from jaxmodels.inference.session import DecodeSession, check_prompt
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inference.structured.constraint import Constraint
from jaxmodels.inference.structured.grammar import reply_grammar
from jaxmodels.inference.structured.vocabulary import Vocabulary
from jaxmodels.inference.towers import default_batch_size, run_frames, tokens_as_media
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.prompt import Message, Prompt, PromptBuilder, content_parts
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.layers.specs import Quant
from jaxmodels.models.common.batches import check_tokens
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
        *,
        module: Any = None,
        prefix_cache_gb: float | None = None,
    ) -> None:
        """Loads the checkpoint's weights, unless it is given a `module` that has them."""
        if prefix_cache_gb is not None and not (isinstance(prefix_cache_gb, int | float) and prefix_cache_gb >= 0):
            raise InputError(f"The prefix cache is {prefix_cache_gb!r} GB. Give a positive size, or 0 for none.")
        self.prefix_cache_gb = prefix_cache_gb
        self._last_prefixes: PrefixCache | None = None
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
        self.module = module or load_module(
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
        if kind != "text":
            return self.processor.prepare(kind, source)
        if self.checkpoint.family.generates:
            return tokens_as_media(self.prompt_to_read(source, raw=True).token_ids)
        return self.processor.text(_checked_text(source), self.tokenizer)

    def prompt_to_read(self, source: Conversation, *, raw: bool) -> Prompt:
        """Returns a checked prompt for its features. A conversation that ends with a reply awaits no other."""
        if raw or not isinstance(source, list | tuple):
            source = _checked_text(source)
        last_message = source[-1] if source else None
        ends_with_reply = isinstance(last_message, Mapping) and last_message.get("role") == "assistant"
        prompt = self.prompt(source, raw, await_reply=not ends_with_reply)
        self._check(prompt)
        return prompt

    def _check(self, prompt: Prompt, room: int = 0) -> None:
        check_prompt(self.module, prompt, room)
        is_filled = np.isin(np.arange(len(prompt.token_ids)), prompt.placeholders)
        check_tokens(self.module.config, np.array(prompt.token_ids), None, is_filled)

    def embed(self, media: Sequence[Media], batch_size: int = 0, *, quiet: bool = False) -> list[np.ndarray]:
        features = run_frames(self.module, media, self.devices, batch=batch_size, quiet=quiet)
        return [
            np.concatenate(frames[:, : medium.soft_tokens]).astype(np.float32)
            for medium, frames in zip(media, features, strict=True)
        ]

    def run_method(self, method: str, media: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        """Runs a method of the module on media of one frame each."""
        return [frames[0] for frames in run_frames(self.module, media, self.devices, method, batch_size)]

    def segmentation_logits(self, pictures: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        self.require("segment")
        return self.run_method("__call__", pictures, batch_size)

    def encode(self, pictures: Sequence[Media], batch_size: int = 0) -> list[np.ndarray]:
        self.require("encode")
        return self.run_method("encode", pictures, batch_size)

    def reconstruct(self, codes: Sequence[np.ndarray], batch_size: int = 0) -> list[np.ndarray]:
        self.require("decode")
        return self.run_method("reconstruct", codes_as_media(codes), batch_size)

    # Prompts and generations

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
        variables = dict(variables or {})
        if tools := tools_of(request):
            variables = {"tools": tools} | variables
        if request.get("tool_choice") == "none":
            variables.pop("tools", None)
        media_kinds = {part["type"] for message in messages for part in content_parts(message)} - {"text"}
        self.require("generate", *media_kinds)
        builder_class = ContinuingBuilder if request.get("continue_final_message") else PromptBuilder
        builder = builder_class(self.tokenizer, self.processor)
        if raw:
            _check_raw_prompt(messages, request, variables)
            return builder.raw(messages)
        thinking = request.get("thinking")
        if thinking is None and builder.template.can_think:
            thinking = self.default_thinking
        messages = with_renderable_system(messages, builder.template)
        return builder.chat(messages, await_reply=await_reply, thinking=thinking, variables=variables)

    @cached_property
    def default_thinking(self) -> bool | None:
        return self.checkpoint.default_thinking

    @cached_property
    def has_length_limit(self) -> bool:
        """Whether the checkpoint says how long a reply may be."""
        return "max_new_tokens" in self.checkpoint.sidecars.generation_settings()

    @cached_property
    def generation_defaults(self) -> GenerationSettings:
        self.require("generate")
        config = self.checkpoint.sidecars.generation_settings()
        return GenerationSettings.read(config, self.module.decoder_config.vocab_size)

    def generation(self, prompt: Prompt, request: Request, number: int = 0, syntax: Syntax | None = None) -> Generation:
        """Checks the prompt and the options, and returns a generation for an `Engine`. `number` seeds its sampling."""
        settings = self.generation_defaults.updated(request)
        tools = tools_of(request)
        self._check(prompt, room=1)
        syntax = syntax or syntax_of(self.tokenizer, has_tools=bool(tools))
        structure = settings.structure
        is_json = structure.schema is not None
        # A stop string would leave half an answer, or no call, with the reason of a whole reply.
        stop = () if is_json or structure.requires_call else settings.stop
        parser = ReplyParser(
            self.tokenizer, syntax, prompt.token_ids, stop, tools, is_json=is_json, single_call=structure.single_call
        )
        constraint = None
        if structure.needs_grammar(tools):
            if request.get("continue_final_message"):
                raise InputError(
                    "A schema, a required call or a strict tool holds from a reply's start. "
                    "Leave it out, or `continue_final_message`."
                )
            grammar = reply_grammar(self._vocabulary, syntax, parser.thought, structure, tools)
            constraint = Constraint(self._vocabulary, grammar)
        is_limited = request.get("max_new_tokens") or self.has_length_limit
        if not is_limited and (parser.opens_thought or request.get("thinking", self.default_thinking)):
            settings = replace(settings, max_new_tokens=MAX_NEW_TOKENS_WITH_REASONING)
        context = self.module.decoder_config.max_position_embeddings
        return Generation(prompt, settings, parser, context, number, constraint)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.module.decoder_config.vocab_size, self.checkpoint.stop_ids)

    def prefix_cache(
        self, earlier: PrefixCache | None = None, most: int = MANY_PREFIXES, *, keeps_newest: bool = False
    ) -> PrefixCache:
        """Returns an empty prefix cache, or the `earlier` one if the weights have not changed since."""
        if earlier and earlier.is_for(self.module):
            return earlier
        return PrefixCache(self.module, self.devices, self.prefix_cache_gb, most, keeps_newest=keeps_newest)

    def engine(self, slots: int, prefixes: PrefixCache | None = None) -> Engine:
        prefixes = prefixes or self.prefix_cache()
        streams = jax.process_count() == 1
        return Engine(self.module, self.devices, self.checkpoint.stop_ids, slots, prefixes, streams=streams)

    def session(self, rows: int) -> DecodeSession:
        return DecodeSession(self.module, rows, self.devices)

    def stream(self, conversation: Conversation, raw: bool, request: Request) -> Iterator[Event]:
        """Answers one prompt, token by token, and keeps its KV cache for the next few."""
        generation = self.generation(self.prompt(conversation, raw, request), request)
        generation.in_conversation = not raw
        self._last_prefixes = self.prefix_cache(self._last_prefixes, FEW_PREFIXES)
        return self.engine(1, self._last_prefixes).run([generation])

    def replies(
        self, generations: Iterable[Generation], count: int, slots: int, label: str = "Generating"
    ) -> list[Reply]:
        """Runs `count` generations, `slots` at a time, and returns their replies in order."""
        replies = []

        def started(generation: Generation) -> Generation:
            replies.append(generation.reply)
            return generation

        with progress(label, count, "reply") as bar:
            for _ in self.engine(min(slots, count)).finish(map(started, generations)):
                bar.update()
        return replies


def codes_as_media(codes: Sequence[np.ndarray]) -> list[Media]:
    return [Media("codes", (picture_codes[None],)) for picture_codes in codes]


def _checked_text(source: Any) -> str:
    if not isinstance(source, str):
        cure = "Messages go to `preprocess(prompt=...)`" if isinstance(source, Mapping) else "Give a string"
        raise InputError(f"A text has the type {type(source).__name__}. {cure}.")
    return source


def _check_raw_prompt(messages: Sequence[Message], request: Request, variables: Mapping[str, Any]) -> None:
    """Refuses what only the chat template can put into a prompt."""
    if request.get("thinking") is not None:
        raise InputError("Thinking is a switch of the chat template, which a raw prompt skips. Give one of the two.")
    if variables.get("tools") or any(message.get("tool_calls") for message in messages):
        raise InputError("Tools need the chat template, which a raw prompt skips. Leave out --raw.")
    if request.get("system"):
        raise InputError("A system prompt needs the chat template, which a raw prompt skips. Leave out --raw.")
