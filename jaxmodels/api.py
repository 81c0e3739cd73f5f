"""The Python API: a loaded model, and a conversation with it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypedDict, Unpack, get_args

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.inference.compilation import use_persistent_cache
from jaxmodels.inference.generation import Generator, Reply
from jaxmodels.inference.reader import Reader
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inference.towers import soft_tokens
from jaxmodels.inputs.audio import AudioSource
from jaxmodels.inputs.image import ImageSource
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import Message, Prompt, PromptBuilder, content_parts, user_turn
from jaxmodels.inputs.tokenizer import Tokenizer
from jaxmodels.inputs.video import VideoSource
from jaxmodels.layers.specs import Quant
from jaxmodels.models.language_model import LanguageModel
from jaxmodels.progress import progress
from jaxmodels.sharding import ONE_DEVICE, Devices
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import load_module
from jaxmodels.weights.locate import PathLike
from jaxmodels.weights.opening import open_checkpoint

Conversation = str | Sequence[Message]
"""One user turn, or messages in the transformers chat form."""


class Options(TypedDict, total=False):
    """Sampling defaults to the checkpoint's generation_config.json, and to greedy where that is silent."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int


class Request(Options, total=False):
    """Media to put before the text of a user turn: one of each kind, or a list."""

    image: ImageSource | list[ImageSource]
    audio: AudioSource | list[AudioSource]
    video: VideoSource | list[VideoSource]


def load(
    checkpoint: PathLike,
    *,
    dtype: DTypeLike = "bfloat16",
    quant: Quant | None = None,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    parts: Collection[str] | None = None,
    mesh: Mesh | str | None = None,
) -> "Model":
    """Loads a short name, a hub id, a local file or folder, or a gs:// URL.

    `quant` says what clip ranges do; the default is "clamp", or "int8" for an int8 checkpoint.
    `config` and `tokenizer` stand in for files that the checkpoint lacks. `parts` picks from "decoder", "vision" and
    "audio"; the default is all that it has. A `mesh` is written as "data=2,fsdp=2,tensor=2", or has those axes.
    """
    dtype = compute_dtype(dtype)
    devices = Devices.choose(mesh, False, None) if isinstance(mesh, str) else Devices(mesh)
    return Model(open_checkpoint(checkpoint, config, tokenizer), dtype, parts, devices, quant)


class Model:
    """A model with its tokenizer and preprocessing. `load` makes one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: np.dtype,
        parts: Collection[str] | None = None,
        devices: Devices = ONE_DEVICE,
        quant: Quant | None = None,
    ) -> None:
        quant = quant or checkpoint.default_quant
        if quant not in get_args(Quant):
            raise InputError(f"quant is {quant!r}. Give one of {', '.join(get_args(Quant))}.")
        self._checkpoint, self._devices = checkpoint, devices
        self.family: str = checkpoint.family.name
        self.parts: tuple[str, ...] = tuple(parts or checkpoint.parts)
        for part in self.parts:
            checkpoint.require(part)
        self._processor = checkpoint.processor(self.parts)
        use_persistent_cache()
        self.module: LanguageModel = load_module(checkpoint, self.parts, dtype, devices.mesh, quant)
        """An ordinary NNX module, for your own `jax.jit` and `jax.grad`."""

    def __repr__(self) -> str:
        return f"<jaxmodels.Model {self._checkpoint.name}: {self.family} with {', '.join(self.parts)}>"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._checkpoint.tokenizer

    def generate(self, prompt: Conversation, *, raw: bool = False, **request: Unpack[Request]) -> Reply:
        """Answers a prompt. `raw` continues its text without the chat template."""
        *_, (reply,) = self._generator(request).steps(self._reader(1), [self._prompt(prompt, raw, request)])
        return reply

    def stream(self, prompt: Conversation, *, raw: bool = False, **request: Unpack[Request]) -> Iterator[str]:
        """As `generate`, yielding the text as it comes."""
        return (piece for piece, _ in self._pieces(prompt, raw, request) if piece)

    def generate_batch(
        self, prompts: Sequence[Conversation], *, raw: bool = False, batch_size: int = 8, **options: Unpack[Options]
    ) -> list[Reply]:
        """Answers many prompts, `batch_size` at a time. The batch size does not change the replies."""
        if isinstance(prompts, str) or batch_size < 1 or options.keys() & TOWER_OF.keys():
            raise InputError("Give a list of prompts, with any media inside their messages, and a positive batch size.")
        generator, replies = self._generator(options), []
        with progress("Generating", len(prompts), "prompt") as bar:
            for start in range(0, len(prompts), batch_size):
                batch = [self._prompt(prompt, raw) for prompt in prompts[start : start + batch_size]]
                *_, finished = generator.steps(self._reader(len(batch)), batch, first_row=start)
                replies += finished
                bar.update(len(batch))
        return replies

    def chat(self, system: str | None = None) -> "Chat":
        """Starts a conversation, which reads each turn only once."""
        return Chat(self, [{"role": "system", "content": system}] if system else [])

    def embed(
        self, *, image: ImageSource | None = None, audio: AudioSource | None = None, video: VideoSource | None = None
    ) -> np.ndarray:
        """The float32 soft tokens [tokens, width] that one input yields for the language model."""
        given = {
            kind: source
            for kind, source in {"image": image, "audio": audio, "video": video}.items()
            if source is not None
        }
        if len(given) != 1:
            raise InputError(f"Give exactly one input to embed: {' or '.join(TOWER_OF)}.")
        ((kind, source),) = given.items()
        media = self._media(kind, source)
        return np.concatenate(soft_tokens(self.module, [media], self._devices)[0][:, : media.rows]).astype(np.float32)

    def _media(self, kind: str, source: Any) -> Media:
        self._require(TOWER_OF[kind])
        return self._processor.prepare(kind, source)

    def _pieces(self, prompt: Conversation, raw: bool, request: Request) -> Iterator[tuple[str, Reply]]:
        return self._generator(request).stream(self._reader(1), self._prompt(prompt, raw, request))

    def _require(self, part: str) -> None:
        self._checkpoint.require(part)
        if part not in self.parts:
            raise InputError(f"The {part} part was not loaded. Add it to `parts`.")

    def _prompt(
        self, prompt: Conversation, raw: bool = False, request: Request | None = None, *, await_reply: bool = True
    ) -> Prompt:
        messages = _messages(prompt, request or {})
        kinds = {part["type"] for message in messages for part in content_parts(message)} - {"text"}
        for part in ("decoder", *(TOWER_OF[kind] for kind in kinds)):
            self._require(part)
        builder = PromptBuilder(self.tokenizer, self._processor)
        return builder.raw(messages) if raw else builder.chat(messages, await_reply=await_reply)

    def _generator(self, options: Options) -> Generator:
        if unknown := options.keys() - Request.__annotations__.keys():
            raise TypeError(f"Unknown option {', '.join(unknown)}. Choose from {', '.join(Request.__annotations__)}.")
        self._require("decoder")
        chosen: dict[str, Any] = {key: value for key, value in options.items() if key in Sampling._fields}
        sampling, stop_ids = (
            Sampling.recommended(self._checkpoint.sidecars.generation_settings()),
            self._checkpoint.stop_ids,
        )
        return Generator(
            self.tokenizer, stop_ids, sampling._replace(**chosen).checked(), options.get("max_new_tokens", 256)
        )

    def _reader(self, rows: int) -> Reader:
        return Reader(self.module, rows, self._devices)


class Chat:
    """A conversation that keeps its cache between turns. `Model.chat` makes one."""

    def __init__(self, model: Model, messages: list[Message]) -> None:
        self.messages = messages
        self._model = model
        self._read: tuple[Reader, Prompt] | None = None

    def send(self, text: str, **request: Unpack[Request]) -> Reply:
        *_, (_, reply) = self._turn(text, request)
        return reply

    def stream(self, text: str, **request: Unpack[Request]) -> Iterator[str]:
        """A turn joins `messages` only once its reply is whole."""
        return (piece for piece, _ in self._turn(text, request) if piece)

    def _turn(self, text: str, request: Request) -> Iterator[tuple[str, Reply]]:
        turn = _messages(text, request)
        generator, prompt = self._model._generator(request), self._model._prompt([*self.messages, *turn])
        reader = self._reader_for(prompt)
        self._read = None  # An interrupted turn leaves the cache in no known state.
        for piece, reply in generator.stream(reader, prompt):
            if reply.finish_reason:
                self.messages += [*turn, {"role": "assistant", "content": reply.text}]
                self._read = reader, prompt
            yield piece, reply

    def _reader_for(self, prompt: Prompt) -> Reader:
        """Templates and users may rewrite earlier turns, and a sliding cache cannot be wound back."""
        if self._read:
            reader, earlier = self._read
            same_tokens = list(prompt.token_ids[:-1][: len(reader.history[0])]) == reader.history[0]
            if same_tokens and all(map(Media.same_content, earlier.media, prompt.media)):
                return reader
        return self._model._reader(1)


def _messages(prompt: Conversation, request: Request) -> Sequence[Message]:
    given: dict[str, Any] = {kind: value for kind, value in request.items() if kind in TOWER_OF and value is not None}
    sources = {
        kind: given[kind] if isinstance(given[kind], list) else [given[kind]] for kind in TOWER_OF if kind in given
    }
    if isinstance(prompt, str):
        return [user_turn(prompt, **sources)]
    if sources:
        raise InputError("With a list of messages, put each image or clip inside its message's content.")
    return prompt
