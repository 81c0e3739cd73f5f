"""The requests that the server takes. Whatever is not listed here is refused by name.

Media are bytes by the time that they leave this file, so no request can name a local file or a URL to fetch.
"""

import base64
import binascii
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from jaxmodels.errors import InputError
from jaxmodels.inference.options import SAMPLING_OPTIONS
from jaxmodels.inference.passes import MAX_TOP_LOGPROBS
from jaxmodels.inputs.pictures.image import PICTURE_FORMATS, open_image

MAX_CHOICES = 16
MAX_MEDIA = 16
MAX_PIXELS = 50_000_000
MAX_MESSAGES = 4096

_VALUES_BESIDE_THE_PROMPT = 20_000
_VALUES_PER_TOKEN = 2

Item = TypeVar("Item")
Body = TypeVar("Body", bound=BaseModel)
# Without this, each bad item gets an error of its own, which takes a thousand times the item's size.
_List = Annotated[list[Item], Field(fail_fast=True)]


def read_body(schema: type[Body], body: bytes, tokens: int) -> Body:
    """Counts the values before it parses them, since each takes far more memory than its JSON does."""
    limit = _VALUES_BESIDE_THE_PROMPT + _VALUES_PER_TOKEN * tokens
    value_count = sum(body.count(separator) for separator in b",:[{")
    if value_count > limit:
        raise InputError(f"The body's JSON has over {limit:,} values, which the context cannot hold. Shorten it.")
    return schema.model_validate_json(body)


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(re.sub(r"\s", "", text), validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise ValueError("give the file's bytes in base64") from None


def _from_picture_url(url: Any) -> bytes:
    header = re.match(r"data:[^,]*;base64,", url) if isinstance(url, str) else None
    if not header:
        raise ValueError("this server opens no file and fetches no URL. Give data:image/png;base64,... instead")
    content = _from_base64(url[header.end() :])
    try:
        # Only the header is read. Some other formats, such as EPS, would be handed to an outside program.
        with open_image(content, PICTURE_FORMATS) as image:
            pixels = image.width * image.height
    except (OSError, SyntaxError):
        raise ValueError("this is no picture. Give a PNG, JPEG or WebP file") from None
    if pixels > MAX_PIXELS:
        raise ValueError(f"the picture has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Scale it down")
    return content


_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients send null for a field that they do not set."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


_Unused = Annotated[Any, Field(exclude=True)]
"""A field that cannot change a reply, such as a hint for a provider's cache or a label for its records."""


class _Part(_Schema):
    cache_control: _Unused = None
    prompt_cache_breakpoint: _Unused = None


class _TextPart(_Part):
    type: Literal["text"]
    text: str
    annotations: _Unused = None

    def as_part(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class _Picture(_Schema):
    url: Annotated[bytes, BeforeValidator(_from_picture_url)]
    detail: Literal["auto", "low", "high", "original"] = "auto"


class _ImagePart(_Part):
    type: Literal["image_url"]
    image_url: _Picture

    def as_part(self) -> dict[str, Any]:
        return {"type": "image", "image": self.image_url.url}


class _Clip(_Schema):
    data: Annotated[bytes, BeforeValidator(_from_base64)]
    format: str = ""
    """The decoder tells the format from the bytes."""


class _AudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: _Clip

    def as_part(self) -> dict[str, Any]:
        return {"type": "audio", "audio": self.input_audio.data}


class _CalledFunction(_Schema):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: _Unused = None


class _ToolCall(_Schema):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: _Unused = None
    """Clients that put a streamed reply together leave it in."""


class Message(_Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[Annotated[_TextPart | _ImagePart | _AudioPart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: _Unused = None
    parsed: _Unused = None

    @property
    def parts(self) -> list[_TextPart | _ImagePart | _AudioPart]:
        return self.content if isinstance(self.content, list) else []

    def as_turn(self) -> dict[str, Any]:
        turn = self.model_dump(exclude={"content"}, exclude_none=True)
        turn["role"] = "system" if self.role == "developer" else self.role
        turn["content"] = [part.as_part() for part in self.parts] or self.content
        # A reply that was cut off while it reasoned has no content.
        if self.role == "assistant" and not turn["content"]:
            turn["content"] = ""
        return turn


class _Function(_Schema):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(_Schema):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Schema):
    include_usage: bool = False
    include_obfuscation: _Unused = None


class _FunctionName(_Schema):
    name: str


class _NamedToolChoice(_Schema):
    type: Literal["function"]
    function: _FunctionName


class _NamedSchema(_Schema):
    name: _Unused = None
    description: str = ""
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: _Unused = None
    """A schema is always enforced."""


class _ResponseFormat(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _checked(self) -> "_ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give `json_schema` with the type json_schema, and with no other")
        return self

    def as_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class ModelRequest(_Schema):
    model: str | None = None
    temperature: float | None = Field(None, ge=SAMPLING_OPTIONS["temperature"].minimum)


# A field for each other sampling option. `Sampling.checked` holds them to their bounds.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (int | None if option.is_integer else float | None, None)
    for name, option in SAMPLING_OPTIONS.items()
    if name not in ModelRequest.model_fields
}
_SamplingSchema: Any = create_model("_SamplingSchema", __base__=_Schema, **_SAMPLING_FIELDS)


class GenerationRequest(_SamplingSchema, ModelRequest):
    max_tokens: int | None = Field(None, ge=1)
    top_k: int | None = Field(None, ge=-1)
    """As in vLLM, -1 is no limit, as 0 is."""
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16), _Listed] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=300)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    metadata: _Unused = None
    prompt_cache_key: _Unused = None
    prompt_cache_options: _Unused = None
    prompt_cache_retention: _Unused = None
    safety_identifier: _Unused = None
    service_tier: _Unused = None
    store: _Unused = None
    user: _Unused = None


class ChatRequest(GenerationRequest):
    messages: _List[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: _List[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    """vLLM's clients switch this off along with `continue_final_message`."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    modalities: _List[Literal["text"]] = []
    prediction: _Unused = None

    @model_validator(mode="after")
    def _checked(self) -> "ChatRequest":
        media_count = sum(part.type != "text" for part in self._parts())
        if media_count > MAX_MEDIA:
            raise ValueError(f"it has {media_count} pictures and clips, and the limit is {MAX_MEDIA}. Send fewer")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError("`max_tokens` and `max_completion_tokens` differ. Give one")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("`add_generation_prompt` must be the opposite of `continue_final_message`. Leave it out")
        return self

    def _parts(self) -> list[_TextPart | _ImagePart | _AudioPart]:
        return [part for message in self.messages for part in message.parts]

    def without_effect(self) -> list[str]:
        """Names the fields that clients set by habit. Refusing them would shut those clients out."""
        names = []
        if any(isinstance(part, _ImagePart) and part.image_url.detail != "auto" for part in self._parts()):
            names.append("A picture's `detail`")
        if self.response_format.json_schema and self.response_format.json_schema.description:
            names.append("A response format's `description`")
        return names


def _as_prompts(value: Any) -> Any:
    is_token_ids = isinstance(value, list) and len(value) > 0 and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_token_ids else value


_TokenIds = Annotated[_List[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | _TokenIds], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_as_prompts)]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _checked(self) -> "CompletionRequest":
        if not (self.max_tokens or self.echo):
            raise ValueError("`max_tokens` is 0, which needs `echo`. Give at least 1")
        return self


class TranscriptionRequest(ModelRequest):
    file: bytes = Field(strict=True)
    language: str = Field("", max_length=32)
    prompt: str = Field("", max_length=4096)
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: Literal["false"] = "false"
