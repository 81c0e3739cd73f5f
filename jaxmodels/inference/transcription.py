"""Transcribes a recording that may be longer than the model can hear at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.audio.loading import AudioSource, load_audio, split_at_pauses
from jaxmodels.progress import log

RATE = 16_000


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds, as `end` is."""
    end: float
    text: str


class Recording:
    """A recording, cut at pauses into clips that the model can take."""

    def __init__(self, runner: Runner, source: AudioSource, max_seconds: int = limits.RECORDING_SECONDS) -> None:
        runner.require("generate", "audio")
        self._runner = runner
        self._samples = load_audio(source, RATE, 1, max_seconds * RATE)
        self.clips = split_at_pauses(self._samples, RATE, runner.processor.longest_clip)

    def sounds(self) -> list[AudioSource]:
        return [(self._samples[clip], RATE) for clip in self.clips]

    def generations(self, prompt: str, options: Request) -> Iterator[Generation]:
        """Yields a generation for each clip, by default greedy, whatever the checkpoint recommends for chat."""
        options = Request(temperature=0) | options
        for number, sound in enumerate(self.sounds()):
            request = options | Request(audio=sound)
            yield self._runner.generation(self._runner.prompt(prompt, False, request), options, number)

    def segments(self, replies: Sequence[Reply]) -> list[Segment]:
        segments = []
        for clip, reply in zip(self.clips, replies, strict=True):
            segments.append(Segment(clip.start / RATE, clip.stop / RATE, reply.answer.strip()))
            if reply.finish_reason != "stop":
                message = "The transcript from %.1f s was cut after %d tokens. Raise --max-new-tokens."
                log.warning(message, clip.start / RATE, len(reply.token_ids))
        return segments


def transcribe(runner: Runner, source: AudioSource, prompt: str, options: Request, batch_size: int) -> list[Segment]:
    if batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give at least 1.")
    recording = Recording(runner, source)
    generations = recording.generations(prompt, options)
    replies = runner.replies(generations, len(recording.clips), batch_size, "Transcribing")
    return recording.segments(replies)


def joined(segments: Sequence[Segment]) -> str:
    return " ".join(segment.text for segment in segments if segment.text)
