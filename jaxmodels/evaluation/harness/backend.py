"""The back end for EleutherAI's lm-evaluation-harness."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxmodels.data.rows.cells import listed
from jaxmodels.errors import InputError, first_few
from jaxmodels.evaluation.harness.placeholders import interleaved, marked_text, split_at_placeholders
from jaxmodels.evaluation.task import batches
from jaxmodels.evaluation.tasks.likelihood import Continuations, score_continuations
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.passes import Scores
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import check_prompt
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.prompt import Prompt, PromptBuilder
from jaxmodels.progress import log, progress

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MEDIA_KEYS = {"image": "visual", "audio": "audio"}


class Backend(TemplateLM):
    MULTIMODAL = True

    def __init__(self, runner: Runner, batch_size: int, max_length: int | None, thinking: bool | None = None) -> None:
        """`thinking` is the chat template's switch. None leaves it at the template's default."""
        super().__init__()
        self._runner = runner
        self._batch_size = batch_size
        self._switches = {} if thinking is None else {"enable_thinking": thinking}
        self._conversations: dict[str, tuple[list[dict[str, str]], bool]] = {}
        """The source of each rendered text with a placeholder. Only its request tells whether it has media."""
        self.cut_replies = 0
        self._runner.require("generate")
        self._builder = PromptBuilder(runner.tokenizer, runner.processor)
        self._context = runner.module.decoder_config.max_position_embeddings
        self.max_length = min(max_length or self._context, self._context)

    @property
    def eot_token_id(self) -> int:
        eos_id = self._runner.tokenizer.eos_id
        return min(self._runner.checkpoint.stop_ids) if eos_id is None else eos_id

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._runner.tokenizer
        bos_id = tokenizer.token_id(tokenizer.special_tokens.get("bos_token", "<bos>"))
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def tokenizer_name(self) -> str:
        return self._runner.checkpoint.origin.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        template = self._runner.tokenizer.template
        return template.text if template and chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self._render(chat_history, add_generation_prompt)
        if any(f"<{kind}>" in text for kind in _MEDIA_KEYS):
            self._conversations[text] = chat_history, add_generation_prompt
        return text

    def _render(self, turns: Sequence[Mapping[str, Any]], await_reply: bool) -> str:
        tokenizer = self._runner.tokenizer
        if tokenizer.template is None:
            raise InputError(f"There is no chat template beside {tokenizer.file}. Leave out --apply_chat_template.")
        variables = {"add_generation_prompt": await_reply, **tokenizer.special_tokens, **self._switches}
        text = tokenizer.template.render(turns, **variables)
        if await_reply:
            return text
        # Without a new turn, the model goes on with the last one.
        content = turns[-1]["content"]
        last_text = content if isinstance(content, str) else content[-1].get("text", "")
        last_text = last_text.strip()
        return text[: text.rindex(last_text) + len(last_text)]

    def _with_media(self, context: str, sources: dict[str, list[Any]]) -> tuple[str, list[Media]]:
        """Returns the context with each placeholder expanded to its medium's tokens, and the media in order."""
        text, media = marked_text(self._runner, interleaved(context, sources))
        if context in self._conversations:
            # The template decides what stands around a medium.
            turns, await_reply = self._conversations[context]
            text = self._render([_with_parts(turn, sources) for turn in turns], await_reply)
        return self._builder.expand(text, media)

    def _check_length(self, prompt: Prompt, room: int) -> None:
        """A prompt with media is never cut, since the cut could go through one."""
        if len(prompt.token_ids) > room:
            raise InputError(
                f"A prompt has {len(prompt.token_ids)} tokens with its media, and there is room for {room}. "
                "Raise --window (max_length) if the model allows, or lower the task's max_gen_toks."
            )
        check_prompt(self._runner.module, prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._runner.tokenizer.encode(string, start=add_special_tokens is not False)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        # An empty context asks for a choice's prior, which no medium may inform.
        has_media = [bool(request.args[0] and _media_of(request.args)) for request in requests]
        text_requests = []
        media_arguments = []
        for request, is_multimodal in zip(requests, has_media, strict=True):
            if is_multimodal:
                media_arguments.append(request.args)
            else:
                text_requests.append(dataclasses.replace(request, arguments=request.args[:2]))
        text_results = iter(super().loglikelihood(text_requests, disable_tqdm) if text_requests else [])
        media_results = iter(self._loglikelihood_with_media(media_arguments))
        return [next(media_results if is_multimodal else text_results) for is_multimodal in has_media]

    def _loglikelihood_with_media(self, requests: list[Any]) -> list[tuple[float, bool]]:
        # The choices of one document come in a row, and share the object that holds its media.
        documents = [list(group) for _, group in itertools.groupby(requests, lambda args: (args[0], id(args[2])))]
        results = []
        prefixes = self._runner.prefix_cache()
        for batch in batches(documents, self._batch_size, "Scoring", "context"):
            scored = score_continuations(self._runner, [self._continuations(document) for document in batch], prefixes)
            for args, scores in zip(itertools.chain(*batch), itertools.chain(*scored), strict=True):
                results.append(_loglikelihood(scores))
                self.cache_hook.add_partial("loglikelihood", args, results[-1])
        return results

    def _continuations(self, requests: list[Any]) -> Continuations:
        first_arguments = requests[0]
        text, media = self._with_media(first_arguments[0], _media_of(first_arguments))
        # As for text, the spaces that end a context count as the continuation's.
        context = self._builder.tokenize(text.rstrip(), media)
        shared = len(context.token_ids)
        prompts = []
        for _, ending, _ in requests:
            ids = context.token_ids + tuple(self.tok_encode(text + ending)[shared:])
            prompts.append(dataclasses.replace(context, token_ids=ids))
            self._check_length(prompts[-1], self.max_length + 1)
        return Continuations(shared, prompts)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        # The harness never reads a text's last token, and so fits one more than a prompt may hold here.
        longest = min(self.max_length + 1, self._context)
        requests_by_context: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, (_, context, ending) in enumerate(requests):
            if len(ending) >= longest:
                raise InputError(f"A continuation has {len(ending)} tokens. Give one of under {longest}.")
            room = longest - len(ending)
            requests_by_context[tuple(context[-room:])].append(number)
        if cut := sum(len(context) + len(ending) > longest for _, context, ending in requests):
            log.warning("%d contexts were cut from the left, to fit in %d tokens.", cut, longest)
        texts = [request[0] for request in requests]
        endings = [request[2] for request in requests]

        def continuations(context: tuple[int, ...]) -> Continuations:
            prompts = [Prompt((*context, *endings[number])) for number in requests_by_context[context]]
            return Continuations(len(context), prompts)

        results = {}
        longest_first = sorted(requests_by_context, key=len, reverse=True)
        prefixes = self._runner.prefix_cache()
        for batch in batches(longest_first, self._batch_size, "Scoring", "context"):
            scored = score_continuations(self._runner, [continuations(context) for context in batch], prefixes)
            for context, context_scores in zip(batch, scored, strict=True):
                for number, scores in zip(requests_by_context[context], context_scores, strict=True):
                    results[number] = _loglikelihood(scores)
                    if texts[number]:
                        self.cache_hook.add_partial("loglikelihood", texts[number], results[number])
        return [results[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        size = min(self.max_length, self._context - 1)
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [list(get_rolling_token_windows(ids, self.prefix_token_id, size, 1)) for ids in texts]
        totals = []
        for request, (text_windows,) in zip(requests, batches(windows, 1, "Scoring", "text"), strict=True):
            scores = self._loglikelihood_tokens([(None, *make_disjoint_window(window)) for window in text_windows])
            totals.append(sum(logprob for logprob, _ in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        # The settings are checked for all requests first. Prompts are made as slots come free, since media are large.
        settings = [self._settings(request.args[1]) for request in requests]
        rooms = [self.max_length - options["max_new_tokens"] for options in settings]
        texts = [""] * len(requests)
        cut = 0

        def start(number: int) -> Generation:
            nonlocal cut
            room = rooms[number]
            prompt = self._prompt(requests[number].args, room)
            if len(prompt.token_ids) > room:
                cut += 1
                prompt = dataclasses.replace(prompt, token_ids=prompt.token_ids[-room:])
            return self._runner.generation(prompt, settings[number], number)

        with progress("Generating", len(requests), "prompt") as bar:
            engine = self._runner.engine(min(self._batch_size, len(requests)))
            for generation in engine.finish(start(number) for number in range(len(requests))):
                reply = generation.reply
                texts[generation.number] = reply.answer
                if reply.finish_reason != "stop":
                    self.cut_replies += 1
                self.cache_hook.add_partial("generate_until", requests[generation.number].args, reply.answer)
                bar.update()
        if cut:
            log.warning("%d prompts were cut from the left, to fit with a reply in %d tokens.", cut, self.max_length)
        return texts

    def _settings(self, generation_kwargs: dict[str, Any]) -> Request:
        options: Any = dict(normalize_gen_kwargs(generation_kwargs))
        until = options.pop("until")
        new_tokens = options.pop("max_gen_toks")
        del options["do_sample"]
        if unknown := options.keys() - set(_SAMPLING_KEYS):
            raise InputError(f"The task asks for {first_few(unknown)}. Only {', '.join(_SAMPLING_KEYS)} are supported.")
        if new_tokens >= self.max_length:
            raise InputError(f"max_gen_toks is {new_tokens}. Give fewer than the model's {self.max_length} positions.")
        return Request(temperature=0, max_new_tokens=new_tokens, stop=[text for text in until if text]) | options

    def _prompt(self, args: Any, room: int) -> Prompt:
        if not (sources := _media_of(args)):
            return Prompt(tuple(self.tok_encode(args[0])))
        text, media = self._with_media(args[0], sources)
        prompt = self._builder.tokenize(text, media)
        self._check_length(prompt, room)
        return prompt


def _loglikelihood(scores: Scores) -> tuple[float, bool]:
    """Returns a continuation's log-probability, and whether greedy decoding would have written it."""
    return float(scores.logprobs.sum()), bool(scores.greedy.all())


def _media_of(args: Any) -> dict[str, list[Any]]:
    """Returns a request's media by kind. The harness puts them after its two other arguments."""
    media = args[2] if len(args) > 2 else {}
    return {kind: sources for kind, key in _MEDIA_KEYS.items() if (sources := listed(media.get(key)))}


def _with_parts(turn: dict[str, str], kinds: Collection[str]) -> dict[str, Any]:
    parts = split_at_placeholders(turn["content"], kinds)
    return {**turn, "content": parts} if any(part["type"] != "text" for part in parts) else turn
