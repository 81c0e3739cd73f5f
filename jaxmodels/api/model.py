"""The public `load`, and the `Model` that it returns."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, Unpack

import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxmodels.api.chat import Chat
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.locate import PathLike
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.rows.columns import ColumnMapping, Columns
from jaxmodels.data.sources.opening import Data
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.files import local_path
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.heads import HEADS
from jaxmodels.heads.prediction import Prediction
from jaxmodels.heads.segmentation import class_names
from jaxmodels.inference.embedding import embed_all
from jaxmodels.inference.engine import final_reply
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.options import DEFAULT_BATCH_SIZE
from jaxmodels.inference.pooling import Pool
from jaxmodels.inference.preprocessing import Sources, preprocess
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inference.requests import Conversation, Options, Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.transcription import joined, transcribe
from jaxmodels.inference.unitok import ZeroShotClassifier, checked_codes
from jaxmodels.inputs.audio.loading import AudioSource
from jaxmodels.inputs.media import LABEL_TEMPLATE, TOWER_OF, TRANSCRIPTION_PROMPT
from jaxmodels.inputs.pictures.image import ImageSource, load_image
from jaxmodels.inputs.pictures.masks import mask_from_logits
from jaxmodels.inputs.pictures.video import VideoSource
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.layers.specs import Quant
from jaxmodels.models.common.batches import MediaBatch
from jaxmodels.parallel.gpus import prepare_for_gpus
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import log
from jaxmodels.training.user_heads import HeadArrays, load_head, stored_heads

Head = TypeVar("Head")


def load(
    checkpoint: PathLike,
    *,
    dtype: DTypeLike = "bfloat16",
    quant: Quant | None = None,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    adapter: PathLike | None = None,
    parts: Collection[str] | None = None,
    mesh: Mesh | str | None = None,
    max_image_tokens: int | None = None,
    prefix_cache_gb: float | None = None,
) -> "Model":
    """Loads a short name, a hub id, a local file or folder, or a gs:// URL.

    `quant` says what clip ranges and weights become. The default is "clamp", or a quantised checkpoint's own type.
    `config` and `tokenizer` stand in for files that the checkpoint lacks. `parts` picks from those that `inspect`
    lists; the default is all. A `mesh` is written as "data=2,fsdp=2,tensor=2", or has those axes. Without one,
    tensors are split over all of this host's accelerators. `max_image_tokens` replaces the checkpoint's budget for a
    picture. `adapter` is a PEFT adapter to apply; one that names its base may also be the `checkpoint`.
    `prefix_cache_gb` is the memory on each device for the KV caches of earlier prompts, and 0 keeps none.
    """
    prepare_for_gpus()
    dtype = compute_dtype(dtype)
    devices = Devices(mesh) if isinstance(mesh, Mesh) else Devices.choose(mesh, False, None)
    opened = open_checkpoint(checkpoint, config, tokenizer, adapter)
    for name in opened.user_heads:
        log.info("%s has a head of yours, which `model.load_head(%r, like)` puts back.", opened.name, name)
    return Model(Runner(opened, dtype, parts, devices, quant, max_image_tokens, prefix_cache_gb=prefix_cache_gb))


class Model:
    """A model with its tokenizer and preprocessing. `load` makes one. What its family cannot do raises `InputError`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.family: str = runner.checkpoint.family.name
        self.parts: tuple[str, ...] = runner.parts

    def __repr__(self) -> str:
        return f"<jaxmodels.Model {self._runner.checkpoint.name}: {self.family} with {', '.join(self.parts)}>"

    def __copy__(self) -> "Model":
        """Gives the copy a runner of its own, so that replacing its `module` leaves this model's alone."""
        return Model(copy.copy(self._runner))

    @property
    def module(self) -> Any:
        """An ordinary NNX module, for your own `jax.jit` and `jax.grad`."""
        return self._runner.module

    @module.setter
    def module(self, module: Any) -> None:
        self._runner.module = module

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runner.tokenizer

    def generate(self, prompt: Conversation, *, raw: bool = False, **request: Unpack[Request]) -> Reply:
        """Answers a prompt. `raw` continues its text without the chat template."""
        return final_reply(self._runner.stream(prompt, raw, request))

    def stream(self, prompt: Conversation, *, raw: bool = False, **request: Unpack[Request]) -> Iterator[str]:
        """Answers as `generate` does, and yields the text as it comes."""
        return (delta.text for delta in self.stream_deltas(prompt, raw=raw, **request) if delta.text)

    def stream_deltas(self, prompt: Conversation, *, raw: bool = False, **request: Unpack[Request]) -> Iterator[Delta]:
        """Answers as `generate` does, and yields what each token adds to the answer, the reasoning and the calls."""
        return (delta for _, delta in self._runner.stream(prompt, raw, request))

    def generate_batch(
        self,
        prompts: Sequence[Conversation],
        *,
        raw: bool = False,
        batch_size: int = DEFAULT_BATCH_SIZE,
        per_prompt: Sequence[Request] | None = None,
        **options: Unpack[Options],
    ) -> list[Reply]:
        """Answers many prompts, `batch_size` at a time: as one reply ends, the next prompt takes its place.

        `per_prompt` has a dictionary for each prompt, of its media and of options that replace the common ones.
        """
        if isinstance(prompts, str) or batch_size < 1 or options.keys() & TOWER_OF.keys():
            raise InputError("Give a list of prompts, with any media inside their messages, and a positive batch size.")
        if per_prompt is not None and len(per_prompt) != len(prompts):
            raise InputError(f"`per_prompt` has {len(per_prompt)} entries for {len(prompts)} prompts. Give one each.")
        runner = self._runner
        if per_prompt is None:
            per_prompt = [Request()] * len(prompts)
        requests = [Request(**options) | prompt_options for prompt_options in per_prompt]
        for request in requests:  # A bad option is reported before any work is done.
            runner.generation_defaults.updated(request)
        generations = (
            runner.generation(runner.prompt(prompt, raw, request), request, number)
            for number, (prompt, request) in enumerate(zip(prompts, requests, strict=True))
        )
        return runner.replies(generations, len(prompts), batch_size)

    def transcribe(
        self,
        audio: AudioSource,
        prompt: str = TRANSCRIPTION_PROMPT,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        **options: Unpack[Options],
    ) -> str:
        """Transcribes a recording of any length, which is cut at pauses into clips that the model can take."""
        return joined(transcribe(self._runner, audio, prompt, Request(**options), batch_size))

    def chat(self, system: str | None = None, *, tools: Sequence[Mapping[str, Any]] | None = None) -> Chat:
        """Starts a conversation, which keeps its KV cache between turns."""
        return Chat(self._runner, system, tools)

    def add_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        targets: str | Sequence[str] = (),
        parts: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        """Adds new adapters to `module`, as `finetune` would. Their factors are float32 `nnx.LoRAParam` variables."""
        from jaxmodels.training.own_loop import add_lora  # Training's libraries are slow to import.

        add_lora(self._runner, lora_rank=rank, lora_alpha=alpha, lora_targets=targets, train=parts, seed=seed)

    def batch(self, rows: Data, *, length: int | None = None, columns: ColumnMapping = None) -> TokenBatch:
        """Makes a `Batch` with one sequence for each row, in any form that `finetune` takes, padded to `length`."""
        return self._batch_maker(rows, length, DataOptions(columns=Columns.parse(columns)))

    @cached_property
    def _batch_maker(self) -> Callable[[Data, int | None, DataOptions], TokenBatch]:
        from jaxmodels.training.own_loop import BatchMaker  # Slow to import.

        return BatchMaker(self._runner)

    def save(self, out: PathLike) -> None:
        """Writes what has changed in `module` into a new folder, which `load` opens and `export` converts.

        A head that you have added as an attribute of `module` is written too, and `load_head` gives it back.
        """
        from jaxmodels.training.own_loop import save  # Slow to import.

        save(self._runner, local_path(out))

    @property
    def saved_heads(self) -> HeadArrays:
        """The heads that `save` has stored in this checkpoint, each with its NumPy arrays by their paths."""
        return stored_heads(self._runner.checkpoint)

    def load_head(self, name: str, like: Head) -> Head:
        """Puts a saved head back as `module.NAME`, and returns it.

        A folder holds no code, so `like` is a new head of the same build, which is copied and then filled.
        """
        return load_head(self._runner, name, like)

    def preprocess(
        self,
        *,
        image: ImageSource | Sequence[ImageSource] | None = None,
        audio: AudioSource | Sequence[AudioSource] | None = None,
        video: VideoSource | Sequence[VideoSource] | None = None,
        text: str | Sequence[str] | None = None,
        prompt: Conversation | Sequence[Conversation] | None = None,
        length: int | None = None,
    ) -> MediaBatch | TokenBatch:
        """Makes NumPy arrays of a list of inputs of one kind, padded to one shape, for `features` and for `module`.

        A language model's `text` is read as it is, and a `prompt` through the chat template, with the media in its
        messages. Both give a `Batch`, padded to `length`. Other inputs give a `MediaBatch`. One input is a list of one.
        """
        sources = Sources.chosen_from(image=image, audio=audio, video=video, text=text, prompt=prompt)
        return preprocess(self._runner, sources, length)

    def embed(
        self,
        *,
        image: ImageSource | Sequence[ImageSource] | None = None,
        audio: AudioSource | Sequence[AudioSource] | None = None,
        video: VideoSource | Sequence[VideoSource] | None = None,
        text: str | Sequence[str] | None = None,
        pool: Pool | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Returns the float32 features of one input, or of each in a list.

        A language model gives a medium's soft tokens or a text's hidden states, and Sapiens2 its backbone's tokens, as
        [tokens, width]. `pool` takes their "mean" or the "last". UniTok gives an embedding [width] of unit length.
        Those of a list come as one array [inputs, width] where each is a vector, and otherwise as a list.
        """
        sources = Sources.chosen_from(image=image, audio=audio, video=video, text=text)
        return embed_all(self._runner, sources, pool, batch_size)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class number that `segment` returns."""
        return class_names(self._runner)

    def segment(self, image: ImageSource) -> np.ndarray:
        """Returns the class of each pixel, as uint8 [height, width] at the picture's own size."""
        self._runner.require("segment")
        picture = load_image(image)
        (logits,) = self._runner.segmentation_logits([self._runner.prepare_media("image", picture)])
        return mask_from_logits(logits, picture.size)

    def predict(self, image: ImageSource, *, boxes: ArrayLike | None = None, mask: Any = None) -> Prediction:
        """Runs a pose, normal, pointmap or matting model.

        Pose takes a box (x, y, width, height) for each person, and by default the whole picture. Normals and points
        take a `mask`, such as `segment` returns, outside of which they are NaN.
        """
        self._runner.require("predict")
        task = HEADS[str(self._runner.checkpoint.task)](self._runner.checkpoint)
        subject = task.subject(load_image(image), boxes, mask)
        return task.predict(self._runner, [subject])[0]

    def encode(self, image: ImageSource) -> np.ndarray:
        """Returns the codes [codebooks, tokens] of the picture's central square."""
        self._runner.require("encode")
        return self._runner.encode([self._runner.prepare_media("image", image)])[0]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Returns the picture that the codes stand for, as float32 [height, width, 3] in -1..1."""
        return self._runner.reconstruct([checked_codes(self._runner, codes)])[0]

    def classify(self, image: ImageSource, labels: Sequence[str], template: str = LABEL_TEMPLATE) -> dict[str, float]:
        """Returns each label's probability, the likeliest first. Each label is put into `template` to be matched."""
        classifier = ZeroShotClassifier(self._runner, labels, template)
        (embedding,) = self._runner.embed([self._runner.prepare_media("image", image)])
        return classifier.probabilities(embedding)
