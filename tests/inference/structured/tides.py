"""A class and a model for tests of structured replies."""

import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Literal

import pydantic

import jaxmodels
from tests.support import FIXTURES

# Like Qwen3.5's in its calls, and in its refusal of any system message but the first.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Call <tool_call><function=NAME> of {{ tools | map(attribute='function.name') | join(', ') }}<|im_end|>
{% endif %}
{% for turn in messages %}
{% if turn.role == 'system' and not loop.first %}{{ raise_exception('System message must be first.') }}{% endif %}
<|im_start|>{{ turn.role }}
{{ turn.content | trim }}{% for call in turn.tool_calls | default([]) %}{{ call.function.name }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Port(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    coast: Literal["east", "west"]


class Tide(pydantic.BaseModel, extra="forbid"):
    """High water."""

    port: Port
    hour: int = pydantic.Field(ge=0, le=23)


@functools.cache
def calling_llama_folder():
    folder = shutil.copytree(FIXTURES / "llama", Path(tempfile.mkdtemp(dir=os.environ["JAXMODELS_CACHE"]), "llama"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@functools.cache
def calling_llama():
    return jaxmodels.load(calling_llama_folder(), dtype="float32")
