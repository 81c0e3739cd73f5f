"""A run's folder: its settings, checkpoints and metrics. Whenever the process dies, what is there can resume."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboardX import SummaryWriter

from jaxmodels.errors import InputError
from jaxmodels.files import PARTIAL_PREFIX, written_whole
from jaxmodels.formats import RUN_FILE
from jaxmodels.settings import Settings
from jaxmodels.training import hosts
from jaxmodels.training.step import Arrays, State
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.locate import is_url
from jaxmodels.weights.remote import Remote
from jaxmodels.weights.save import write_sidecars
from jaxmodels.weights.sidecars import Sidecars

METRICS_FILE = "metrics.jsonl"
_CHUNK_BYTES = 1 << 26


class RunFolder:
    """Small files are written locally, and for a URL copied there with each checkpoint."""

    def __init__(self, out: str) -> None:
        self.name = out
        self._remote = Remote(out) if is_url(out) else None
        if self._remote:
            self._local, names = self._remote.mirror(METRICS_FILE), self._remote.names
        else:
            self._local = Path(out).expanduser().resolve()
            if self._local.is_file():
                raise InputError(f"{out} is a file. Give --out a new folder.")
            names = {file.name for file in self._local.glob("*") if not file.name.startswith(PARTIAL_PREFIX)}
        if names and RUN_FILE not in names:
            raise InputError(
                f"{out} holds other files than a run's, and nothing is overwritten. Give --out a new folder."
            )
        Sidecars(self._local).check_version()
        self._record = Settings.read(self._local / RUN_FILE) if names else None

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Refuses to go on with any of these other than the run began with."""
        began = self._record.section("settings").values if self._record else {}
        now = json.loads(json.dumps(settings))
        if changed := [
            f"{key} was {began[key]} and is now {now[key]}" for key in now if began.get(key, now[key]) != now[key]
        ]:
            raise InputError(
                f"{self.name} holds a run with other settings: {'; '.join(changed)}. "
                "Give the same settings to resume it, or another --out to start a new one."
            )

    @contextlib.contextmanager
    def opened(self, origin: Checkpoint, record: dict[str, Any]) -> Iterator[None]:
        self.check_settings(record["settings"])
        with contextlib.ExitStack() as stack:
            hosts.gather("Every host has looked at the folder")
            with self._saving():
                if hosts.is_first():
                    self._begin(origin, record, stack)
                hosts.gather("The folder is ready")
                root = self._remote.orbax_path if self._remote else str(self._local)
                options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
                self._manager = ocp.CheckpointManager(f"{root}/checkpoints", options=options)
            self.step: int = self._manager.latest_step() or 0
            if hosts.is_first():
                self._open_metrics(stack)
            try:
                yield
            finally:
                with self._saving():
                    self._manager.wait_until_finished()
                    self._manager.close()
                    self._publish()

    def restore(self, abstract: State, on_host: bool) -> State:
        """Into the given shardings, whatever devices wrote it."""
        target = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), abstract) if on_host else abstract
        items = {
            name: ocp.args.PyTreeRestore(
                tree, restore_args=ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=name == "weights"
            )
            for name, tree in target._asdict().items()
        }
        try:
            restored = self._manager.restore(self.step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax wraps what TensorStore raises in plain exceptions.
            raise InputError(
                f"Cannot read {self.name}/checkpoints/{self.step} ({str(error)[:200]}). "
                "Move that folder away to resume from the one before."
            ) from error
        return State(restored["weights"], restored["optimizer"])

    def save(self, step: int, state: State, constants: Arrays, position: dict[str, int]) -> None:
        """Returns once the arrays are on the host. The files are written while training goes on."""
        weights = state.weights | constants
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), weights)
        items = ocp.args.Composite(
            weights=ocp.args.PyTreeSave(weights, save_args=chunked),
            optimizer=ocp.args.PyTreeSave(state.optimizer),
            position=ocp.args.JsonSave(position),
        )
        with self._saving():
            self._manager.save(step, args=items, force=True)
            self._publish()

    def log(self, step: int, values: dict[str, float]) -> None:
        if hosts.is_first():
            with self._saving(), (self._local / METRICS_FILE).open("a") as file:
                file.write(json.dumps({"step": step, **values}) + "\n")
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def _begin(self, origin: Checkpoint, record: dict[str, Any], stack: contextlib.ExitStack) -> None:
        if self._record is None:
            with written_whole(self._local / RUN_FILE) as scratch:
                scratch.write_text(json.dumps(record, indent=2) + "\n")
        try:
            fcntl.flock(stack.enter_context((self._local / RUN_FILE).open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another process is training in {self.name}. Stop it, or give another --out.") from error
        except OSError:
            pass  # Some network file systems have no locks.
        write_sidecars(origin, self._local)
        if self._remote:
            self._remote.upload(first=RUN_FILE)

    def _open_metrics(self, stack: contextlib.ExitStack) -> None:
        """Drops what was logged after the checkpoint, since those steps run again."""
        file = self._local / METRICS_FILE
        whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
        with written_whole(file) as scratch:
            scratch.write_text("".join(f"{line}\n" for line in whole_lines if json.loads(line)["step"] <= self.step))
        self._board = SummaryWriter(str(self._local / "tensorboard"), purge_step=self.step + 1, flush_secs=10)
        stack.callback(self._board.close)

    def _publish(self) -> None:
        if self._remote and hosts.is_first():
            self._board.flush()
            self._remote.upload()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            cure = (
                "Run `pip install gcsfs`"
                if isinstance(error, ImportError)
                else "Free some space or mend the permissions"
            )
            raise InputError(
                f"Cannot write to {self.name}: {str(error).split(' [source')[0][-300:]}. "
                f"Earlier checkpoints are whole. {cure}, and run the same command to resume."
            ) from error
