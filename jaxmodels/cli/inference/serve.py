import ipaddress
import logging
import socket
from importlib.util import find_spec

import click

from jaxmodels.cli.common import COUNT, Common, max_image_tokens_flag, with_common_flags
from jaxmodels.errors import InputError
from jaxmodels.inference.options import CPU_PREFIX_CACHE_GB, DEFAULT_BATCH_SIZE, PREFIX_CACHE_DIVISOR
from jaxmodels.progress import log

_LONGEST_DEFAULT_CONTEXT = 8192
_SECONDS_TO_FINISH = 5


@click.command()
@with_common_flags
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="JAXMODELS_API_KEY", show_envvar=True, help="The key that clients must give.")
@click.option("--no-api-key", is_flag=True, help="Let anyone who can reach --host use the model.")
@click.option("--name", help="The model's name in the API.  [default: --ckpt]")
@click.option(
    "--batch-size", type=COUNT, default=DEFAULT_BATCH_SIZE, show_default=True, help="Replies that are written at once."
)
@click.option("--max-queue", type=click.IntRange(min=0), default=128, show_default=True, help="Requests that may wait.")
@click.option(
    "--max-context",
    type=click.IntRange(min=2),
    help=f"Tokens in a prompt and its reply.  [default: the model's, up to {_LONGEST_DEFAULT_CONTEXT}]",
)
@click.option(
    "--prefix-cache-gb",
    type=click.FloatRange(min=0),
    help="Memory on each device for the KV caches of earlier prompts. 0 keeps none.  "
    f"[default: 1/{PREFIX_CACHE_DIVISOR} of what the weights leave, or {CPU_PREFIX_CACHE_GB} on a CPU]",
)
@max_image_tokens_flag
def serve(
    common: Common,
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    name: str | None,
    batch_size: int,
    max_queue: int,
    max_context: int | None,
    prefix_cache_gb: float | None,
    max_image_tokens: int | None,
) -> None:
    """Serve a model through OpenAI's API, to try it and evaluate it from other tools."""
    if not all(map(find_spec, ("anyio", "pydantic", "python_multipart", "starlette", "uvicorn"))):
        raise InputError("`serve` needs a web server. Install jaxmodels with its `serve` extra.")
    if api_key == "":
        raise InputError("--api-key is empty, which would let anyone in. Give a key, or leave the flag out.")
    if api_key and no_api_key:
        raise InputError("Give --api-key or --no-api-key, not both. $JAXMODELS_API_KEY counts as the first.")
    import uvicorn

    from jaxmodels.serving.app import make_app

    with _listening(host, port) as listener:  # A port that is taken is reported before minutes go into loading.
        address, port, *_ = listener.getsockname()
        if not (api_key or no_api_key or ipaddress.ip_address(address).is_loopback):
            raise InputError(
                f"Anyone who can reach {host} could use the model. Give --api-key, or --no-api-key to allow that."
            )
        checkpoint = common.open()
        checkpoint.parts_for("generate")
        runner = common.load(checkpoint, max_image_tokens=max_image_tokens)
        runner.prefix_cache_gb = prefix_cache_gb
        runner.generation_defaults.updated({})  # A bad generation_config.json would otherwise fail every request.
        model_context = runner.module.decoder_config.max_position_embeddings
        context = max_context or min(model_context, _LONGEST_DEFAULT_CONTEXT)
        if context > model_context:
            raise InputError(f"--max-context is {context}. Give at most the model's context, {model_context}.")
        name = name or common.ckpt
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{port}/v1"
        app = make_app(
            runner, name, slots=batch_size, max_queue=max_queue, context=context, api_key=api_key, is_public=no_api_key
        )
        # uvicorn's own settings would send the requests' log to stdout.
        requests_log = logging.getLogger("uvicorn.access")
        requests_log.handlers = list(log.handlers)
        requests_log.setLevel(logging.INFO)
        common.report({"url": url, "model": name}, f"Serving '{name}' at {url}. Ctrl-C stops it.")
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:
            log.info("Stopped.")


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host.") from error
