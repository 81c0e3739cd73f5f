"""`load`, and the model that it gives."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Unpack

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.api.chat import Chat
from jaxmodels.api.pictures import PictureMethods
from jaxmodels.api.requests import Conversation, Options, Request, messages_of
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.inference.generation import Generator, Reply
from jaxmodels.inference.reader import Reader
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Prompt, PromptBuilder, content_parts
from jaxmodels.layers.specs import Quant
from jaxmodels.progress import progress
from jaxmodels.sharding import Devices
from jaxmodels.weights.locate import PathLike
from jaxmodels.weights.opening import open_checkpoint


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
    `config` and `tokenizer` stand in for files that the checkpoint lacks. `parts` picks from those that `inspect`
    lists; the default is all. A `mesh` is written as "data=2,fsdp=2,tensor=2", or has those axes. Without one,
    tensors are split over all of this host's accelerators.
    """
    dtype = compute_dtype(dtype)
    devices = Devices(mesh) if isinstance(mesh, Mesh) else Devices.choose(mesh, False, None)
    return Model(open_checkpoint(checkpoint, config, tokenizer), dtype, parts, devices, quant)


class Model(PictureMethods):
    """A model with its tokenizer and preprocessing. `load` makes one. What its family cannot do raises `InputError`."""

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
                batch = [
                    self._prompt(prompt, raw, Request(**options)) for prompt in prompts[start : start + batch_size]
                ]
                *_, finished = generator.steps(self._reader(len(batch)), batch, first_row=start)
                replies += finished
                bar.update(len(batch))
        return replies

    def chat(self, system: str | None = None) -> Chat:
        """Starts a conversation, which reads each turn only once."""
        return Chat(self, [{"role": "system", "content": system}] if system else [])

    def _pieces(self, prompt: Conversation, raw: bool, request: Request) -> Iterator[tuple[str, Reply]]:
        return self._generator(request).stream(self._reader(1), self._prompt(prompt, raw, request))

    def _prompt(
        self, prompt: Conversation, raw: bool = False, request: Request | None = None, *, await_reply: bool = True
    ) -> Prompt:
        messages = messages_of(prompt, request or {})
        kinds = {part["type"] for message in messages for part in content_parts(message)} - {"text"}
        self._require("generate", *kinds)
        builder = PromptBuilder(self.tokenizer, self._processor)
        if (thinking := (request or {}).get("thinking")) is not None and raw:
            raise InputError(
                "Thinking is a switch of the chat template, which a raw prompt skips. Give one of the two."
            )
        return builder.raw(messages) if raw else builder.chat(messages, await_reply=await_reply, thinking=thinking)

    def _generator(self, options: Options) -> Generator:
        if unknown := options.keys() - Request.__annotations__.keys():
            raise TypeError(f"Unknown option {', '.join(unknown)}. Choose from {', '.join(Request.__annotations__)}.")
        self._require("generate")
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
