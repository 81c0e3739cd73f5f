"""The process that `sandbox.py` starts. It answers each line of JSON with one, and imports nothing of jaxmodels."""

import contextlib
import datetime
import faulthandler
import functools
import io
import json
import os
import signal
import sys
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def serve(most_bytes: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to all of a job's processes.
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit, and macOS refuses it.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for request in sys.stdin:
        text, variables, seconds, most_characters = json.loads(request)
        # This watchdog ends the process even inside a call into C, which a Python timer cannot do.
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            answer = json.dumps(_render(text, variables, most_characters))
        except MemoryError:
            answer = json.dumps(["limit", f"it needs over {most_bytes // 10**6} MB"])
        except Exception as error:  # A template is a program, and can fail in any way.
            answer = json.dumps(["error", str(error)])
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


def _render(text: str, variables: dict[str, Any], most_characters: int) -> tuple[str, str]:
    rendered = io.StringIO()
    for piece in _compiled(text).generate(variables):
        if rendered.tell() + len(piece) > most_characters:
            return "limit", f"it makes over {most_characters:,} characters"
        rendered.write(piece)
    return "text", rendered.getvalue()


class _Generation(Extension):
    """Renders what `{% generation %}` encloses. Targets are found without these marks, which few templates have."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compiled(text: str) -> jinja2.Template:
    """Gives the template the options and helpers that it would have in transformers."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(text)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
