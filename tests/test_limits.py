"""Each limit refuses a small file that claims to be huge, in little memory."""

import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import soundfile

from jaxmodels import InputError, limits
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.formats import read_tensors
from jaxmodels.inputs.audio.loading import load_audio
from jaxmodels.inputs.pictures.image import load_image
from jaxmodels.inputs.text.template import ChatTemplate
from tests.support import edit_json, shard


def assert_refused_cheaply(function, *arguments, match, most_bytes=20e6):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=match):
            function(*arguments)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def sparse(file, head, size):
    with file.open("wb") as stream:
        stream.write(head)
        stream.truncate(size)
    return file


def gguf_head(tensors, value=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, 1) + struct.pack("<Q", 1) + b"k" + value


@pytest.mark.parametrize(
    ("head", "match"),
    [
        (struct.pack("<Q", limits.HEADER_BYTES + 1) + b"{", "bytes of header"),
        (gguf_head(limits.TENSORS + 1), "tensors"),
        (gguf_head(0, struct.pack("<IQ", 8, limits.HEADER_BYTES)), "bytes of header"),
        (gguf_head(0, struct.pack("<IIQ", 9, 8, limits.HEADER_VALUES)), "values"),
        (gguf_head(0, struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 100), "nesting"),
    ],
    ids=["safetensors", "tensors", "string", "array", "nesting"],
)
def test_headers(tmp_path, head, match):
    assert_refused_cheaply(read_tensors, sparse(tmp_path / "model", head, 200_000_000), match=f"{match}.* the limit")


def test_too_many_safetensors(tmp_path):
    header = b"{" + b'"data_offsets"' * (limits.TENSORS + 1)
    (file := tmp_path / "model").write_bytes(struct.pack("<Q", len(header)) + header)
    assert_refused_cheaply(read_tensors, file, match="tensors, and the limit")


@pytest.mark.parametrize("depth", [limits.NESTING + 2, 100_000])
def test_nested_json(tmp_path, depth):
    (file := tmp_path / "rows.jsonl").write_text('{"text": ' + "[" * depth + "]" * depth + "}")
    assert_refused_cheaply(lambda file: open_rows(file)[0], file, match="line 1.*nested")


def test_a_config_of_endless_layers(run, copy_of):
    edit_json((folder := copy_of("llama")) / "config.json", lambda config: config.update(num_hidden_layers=10**9))
    run("inspect", "--ckpt", folder).assert_refused("num_hidden_layers", limits.LAYERS)


def test_a_picture_of_too_many_pixels(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = chunk(b"IHDR" + struct.pack(">IIBBBBB", 16_000, 16_000, 8, 2, 0, 0, 0))
    (file := tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + size + chunk(b"IDAT"))
    assert_refused_cheaply(load_image, file, match="250,000,000 pixels.*Scale it down")


def test_a_clip_of_an_hour(tmp_path):
    soundfile.write(file := tmp_path / "long.flac", np.zeros(3600 * 2000, np.int16), 2000)
    assert_refused_cheaply(load_audio, file, 16_000, 1, 480_000, match="3600.*limit is 30 s")


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/hostname", "..", "..\\outside", "C:outside", "a\0b"])
def test_a_shard_cannot_leave_its_folder(run, copy_of, name):
    shard(folder := copy_of("llama"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    run("inspect", "--ckpt", folder).assert_refused("weight_map", "same folder")


@pytest.mark.parametrize(
    "text",
    [
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ strftime_now.__globals__.datetime.sys }}",
        "{% include 'config.json' %}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'a' * 99999 %}{% for i in s %}{% for j in s %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for i in range(30) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ 'a' | center(10 ** 9) | length }}",
        "{{ 'a'.ljust(1000000000) | length }}",
        "{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_runs_no_code_and_ends(monkeypatch, text):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 1)
    assert_refused_cheaply(ChatTemplate(text, "there").render, [], match="template in there failed")
    monkeypatch.undo()
    assert ChatTemplate("{{ messages[0].content }}", "here").render([{"content": "Still works"}]) == "Still works"
