"""Checkpoints and data behind URLs: file://, and a bucket on loopback through the real gcsfs."""

import shutil
import tracemalloc
from types import SimpleNamespace

import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.locate import local_copy
from jaxmodels.data.rows import media_files
from jaxmodels.training.run_folder import lock as run_lock
from jaxmodels.training.run_folder.folder import RunFolder
from jaxmodels.training.run_folder.record import JobRecord
from tests.checkpoint.sources.stand_in_bucket import serving
from tests.support import FIXTURES, assert_same_weights, shard, tiny

NAMES = ["my cat.png", "café.png", "a(1).png", "100%.png", "a%20b.png", "what?.png", "#1.png", "[x]*.png", "in/a+b.png"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmodels.remote.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def bucket(monkeypatch):
    with serving(monkeypatch) as bucket:
        yield bucket


@pytest.fixture
def uploaded(bucket, copy_of):
    shard(folder := copy_of("llama"))
    bucket.objects.update({f"llama/{file.name}": file.read_bytes() for file in folder.iterdir()})
    return "bucket://b/llama"


def test_a_large_file_is_copied_in_little_memory(tmp_path):
    with (file := tmp_path / "large.jsonl").open("wb") as handle:
        handle.truncate(200_000_000)
    tracemalloc.start()
    copy = local_copy(file.as_uri())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert copy.stat().st_size == 200_000_000
    assert peak < 50_000_000


@pytest.mark.parametrize("name", NAMES)
def test_media_are_found_whatever_their_names(tmp_path, name):
    (file := tmp_path / "my data" / name).parent.mkdir(parents=True)
    file.write_text(name)
    assert media_files.fetch(media_files.location((tmp_path / "my data").as_uri(), name)).read_text() == name


def test_media_are_found_in_a_bucket_whatever_their_names(bucket):
    bucket.objects.update({f"my data/{name}": name.encode() for name in NAMES})
    assert [media_files.fetch(media_files.location("bucket://b/my data", name)).read_text() for name in NAMES] == NAMES


def test_a_checkpoint_arrives_despite_a_busy_bucket_and_is_kept(bucket, uploaded, cache):
    bucket.failures += [429, 503]
    assert_same_weights(jaxmodels.load(uploaded, dtype="float32"), tiny("llama"))
    assert (bucket.failures, len([*cache.rglob("*.safetensors")])) == ([], 3)


def test_weights_are_streamed_where_the_disk_has_no_room(uploaded, cache, monkeypatch):
    room = (FIXTURES / "llama/model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=room))
    assert_same_weights(jaxmodels.load(uploaded, dtype="float32", mesh="fsdp=2,tensor=2"), tiny("llama"))
    assert not [*cache.rglob("*.safetensors")]


def test_the_hosts_of_a_cluster_stream_a_large_checkpoint(uploaded, cache, monkeypatch):
    monkeypatch.setattr("jaxmodels.checkpoint.sources.streaming._LARGE_BYTES", 1000)
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    assert not open_checkpoint(uploaded).missing
    assert not [*cache.rglob("*.safetensors")]


def test_a_file_that_cannot_be_streamed_needs_room_first(bucket, cache, monkeypatch):
    bucket.objects["model.gguf"] = bytes(1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=999))
    with pytest.raises(InputError, match=r"has room for .* JAXMODELS_CACHE"):
        jaxmodels.load("bucket://b/model.gguf")
    assert not [*cache.rglob("*.gguf")]


def test_a_consoles_placeholder_leaves_a_folder_empty(bucket):
    bucket.objects["run/"] = b""
    folder = RunFolder("bucket://b/run", open_checkpoint(FIXTURES / "llama"))
    folder.check(JobRecord({}))
    bucket.objects["run/notes.txt"] = b"Mine"
    with pytest.raises(InputError, match="holds other files"):
        folder.check(JobRecord({}))


def test_a_lease_keeps_a_second_job_out_until_the_first_has_ended_or_died(bucket, monkeypatch):
    monkeypatch.setattr(run_lock, "RENEWAL_SECONDS", 0.3)
    with run_lock.locked("bucket://b/run") as check:
        with pytest.raises(InputError, match="Another process is training"), run_lock.locked("bucket://b/run"):
            pass
        check()
    assert not bucket.objects

    bucket.objects["run/.lease"] = b"a job that was killed"
    with run_lock.locked("bucket://b/run") as check:
        check()


def test_a_job_that_has_lost_its_lease_learns_it_before_saving(bucket):
    with run_lock.locked("bucket://b/run") as check:
        bucket.objects["run/.lease"] = b"the job that took over"
        with pytest.raises(InputError, match="Another process is training"):
            check()
    assert bucket.objects == {"run/.lease": b"the job that took over"}
