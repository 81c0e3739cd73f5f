"""Lets one job at a time write to a run's folder, without keeping out the job that follows a crash."""

import contextlib
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.progress import log
from jaxmodels.remote import RemotePath, is_url

LEASE_FILE = ".lease"
RENEWAL_SECONDS = 10.0
_RENEWALS_MISSED = 4


@contextlib.contextmanager
def locked(out: str) -> Iterator[Callable[[], None]]:
    """Yields a check, to call before each save, that raises if the folder is no longer this job's."""
    with contextlib.ExitStack() as stack:
        if not is_url(out):
            folder = Path(out).expanduser().resolve()
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _taken(out) from None
            except OSError:  # Some network file systems cannot lock a folder.
                out = folder.as_uri()
        if is_url(out):
            yield stack.enter_context(_leased(RemotePath(out)))
        else:
            yield lambda: None


@contextlib.contextmanager
def _leased(folder: RemotePath) -> Iterator[Callable[[], None]]:
    """Holds a lease, since a bucket has no locks. The owner keeps rewriting a file, and a stale one has expired."""
    owner = uuid.uuid4().hex.encode()
    done = threading.Event()

    def is_ours() -> bool:
        return (folder.read(LEASE_FILE) or owner).startswith(owner)

    def check() -> None:
        if not is_ours():
            raise _taken(folder.url)

    def renew() -> None:
        while not done.wait(RENEWAL_SECONDS):
            with contextlib.suppress(InputError):  # The next save reports a lasting failure.
                check()
                folder.write(LEASE_FILE, b"%s %f" % (owner, time.time()))

    if not folder.write(LEASE_FILE, owner, replace=False):
        _await_expiry(folder)
        folder.delete(LEASE_FILE)
        if not folder.write(LEASE_FILE, owner, replace=False):
            raise _taken(folder.url)
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield check
    finally:
        done.set()
        renewing.join()
        with contextlib.suppress(InputError):  # A lease that is left behind expires.
            check()
            folder.delete(LEASE_FILE)


def _await_expiry(folder: RemotePath) -> None:
    seen = folder.read(LEASE_FILE)
    patience = _RENEWALS_MISSED * RENEWAL_SECONDS
    log.info("Another job has been training in %s. Waiting up to %.0f s to see if it has ended.", folder.url, patience)
    for _ in range(_RENEWALS_MISSED):
        time.sleep(RENEWAL_SECONDS)
        now = folder.read(LEASE_FILE)
        if now is None:
            return
        if now != seen:
            raise _taken(folder.url)


def _taken(out: str) -> InputError:
    return InputError(f"Another process is training in {out}. Stop it, or give another --out.")
