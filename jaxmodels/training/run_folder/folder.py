"""A run's folder: its settings, checkpoints and metrics. Whenever the process dies, what is there can resume."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import edition_for, final_steps
from jaxmodels.checkpoint.sidecars import FETCHED_FIRST, Sidecars
from jaxmodels.checkpoint.write.sidecars import write_sidecars
from jaxmodels.errors import InputError, tensorstore_message
from jaxmodels.files import PARTIAL_PREFIX, atomic_write
from jaxmodels.formats import METRICS_FILE, RUN_FILE
from jaxmodels.parallel import hosts
from jaxmodels.remote import RemotePath, is_url
from jaxmodels.settings import Settings
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.run_folder.lock import LEASE_FILE, locked
from jaxmodels.training.run_folder.metrics_log import MetricsLog, logged_steps
from jaxmodels.training.run_folder.record import (
    EXTENDABLE,
    RUN_VERSION,
    JobRecord,
    changed_code,
    changed_model,
    changed_settings,
    note_code,
    note_job,
    write_record,
)
from jaxmodels.training.run_folder.retention import Best, Retention
from jaxmodels.training.step.train_step import Arrays, TrainState

_CHUNK_BYTES = 1 << 26
_SMALL_ARRAY_BYTES = 1 << 22
_NAMES_OF_CODE = ("reward", "loss")


class RunFolder:
    """The `--out` of a run. For a URL, small files are written locally and uploaded with each checkpoint."""

    def __init__(self, out: str, model: Checkpoint, keep: int = 2) -> None:
        self.name = out
        self.version = RUN_VERSION
        self.settings: Mapping[str, Any] = {}
        """Those of its record. Until the folder is `opened`, they are the last job's."""
        self._model = model
        self._retention = Retention(keep)
        self._fingerprints = model.fingerprints  # Now, while no other host is waiting for this one.

    def as_it_began(self, config: TrainingConfig) -> tuple[Checkpoint, TrainingConfig]:
        """Returns the edition of the model that the run began with, and the config under its version's rules."""
        if record := self._read_record():
            self._model = edition_for(record, self._model)
            self.settings = record.section("settings").values
            padding = tuple(map(tuple, self.settings.get("padding", ())))
            config = config.replace(batch=config.batch.replace(padding=padding))
        if self.version < 3:  # Such a run adapts fused projections as one, and ignores what its base was trained with.
            self._model = replace(self._model, keeps_run_defaults=False)
            config = config.replace(lora=config.lora.replace(adapts_only_named=False))
        return self._model, config

    def check(self, job: JobRecord) -> None:
        """Reads the folder afresh, and refuses it unless it is empty or a run of this model and these settings."""
        record = self._read_record()
        if record is None:
            return
        settings = dict(job.settings)
        if self.version == 1:  # Such a run packs no media, so it keeps to any limit on that.
            settings |= {"images": None, "clips": None}
        if job.code_may_differ:
            began = record.section("settings").values
            settings |= {name: began[name] for name in _NAMES_OF_CODE if settings.get(name) and began.get(name)}
        fixed = {key: value for key, value in settings.items() if key not in EXTENDABLE}
        if not job.may_extend and not changed_settings(record, fixed, job.defaults):
            self._refuse_extension(changed_settings(record, settings, job.defaults))
        changes = changed_settings(record, fixed if job.may_extend else settings, job.defaults)
        changes = changes or changed_model(record, self._model, self._described_in)
        if changes:
            raise InputError(
                f"{self.name} holds a run with other settings: {'; '.join(changes)}. "
                "Give the same settings to resume it, or another --out to start a new one. To train on from its "
                f"weights, also give --ckpt {self.name}."
            )
        changed = changed_code(record, job.code)
        if changed and not job.code_may_differ:
            raise InputError(
                f"{self.name} holds a run whose {' and '.join(changed)} has changed since its last job. To go on with "
                "the new one, add --allow-changed-code (allow_changed_code=True in Python). Or restore the old one, "
                "or give another --out."
            )

    def _refuse_extension(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"{self.name} holds a run with other settings: {'; '.join(changes)}. To go on with these, add "
                f"--resume {self.name}. To start a new run, give another --out."
            )

    def _read_record(self) -> Settings | None:
        """Lists the folder, and returns its `run.json`, or None if it is empty."""
        self._remote = RemotePath(self.name) if is_url(self.name) else None
        if self._remote:
            self._local = self._remote.mirror({*FETCHED_FIRST, METRICS_FILE})
            is_file = self._remote.is_file
            names = list(self._remote.names)
        else:
            self._local = Path(self.name).expanduser().resolve()
            is_file = self._local.is_file()
            names = [file.name for file in self._local.glob("*")]
        if is_file:
            raise InputError(f"{self.name} is a file. Give --out a new folder.")
        self._names = {name for name in names if not name.startswith((PARTIAL_PREFIX, LEASE_FILE))}
        if not self._names:
            return None
        if RUN_FILE not in self._names:
            raise InputError(
                f"{self.name} holds other files than a run's, and nothing is overwritten. Give --out a new folder."
            )
        Sidecars(self._local).check_version()
        record = Settings.read(self._local / RUN_FILE)
        self.version = record.integer("run_version", 1)
        if self.version > RUN_VERSION:
            raise InputError(
                f"{self.name} is a run of version {self.version}, and this jaxmodels resumes up to {RUN_VERSION}. "
                "Upgrade jaxmodels."
            )
        return record

    @property
    def has_begun(self) -> bool:
        return "checkpoints" in self._names

    def forget_reward(self) -> None:
        """Lets the next job bring another reward unasked, since this one has failed."""
        if hosts.is_first():
            with self._saving():
                kept = {name: fingerprint for name, fingerprint in self._job.code.items() if name != "reward"}
                note_code(self._local, kept, {})

    def read(self, name: str) -> bytes:
        """Returns a file of the run, or nothing if it has none of that name."""
        if name not in self._names:
            return b""
        if self._remote:
            return self._remote.read(name) or b""
        return (self._local / name).read_bytes()

    def history(self) -> list[dict[str, Any]]:
        """Returns the log's line for each step, as the first host's copy has them."""
        return hosts.gather(logged_steps(self._local) if hosts.is_first() else None)[0]

    @property
    def best(self) -> Best | None:
        """The kept checkpoint with the lowest validation loss."""
        return self._retention.best

    @property
    def _described_in(self) -> Path | None:
        """The folder with the run's sidecars. Until it has a place for checkpoints, they may be half-written."""
        return self._local if self.has_begun else None

    @contextlib.contextmanager
    def opened(self, job: JobRecord, notes: dict[str, Any], files: dict[str, bytes]) -> Iterator[None]:
        """Locks the folder for this job, and adds the `files`. `notes` go into a new run's record."""
        self._job = job
        with contextlib.ExitStack() as stack:
            with hosts.failing_together(), self._saving():
                if hosts.is_first():
                    self._require_lock = stack.enter_context(locked(self.name))
                    self.check(job)  # Another job may have come and gone while the data was being checked.
                    self._begin(notes, files)
            with hosts.failing_together():
                if not hosts.is_first():
                    self._join()
            with self._saving():
                root = self._remote.orbax_path if self._remote else str(self._local)
                options = ocp.CheckpointManagerOptions(
                    preservation_policy=self._retention, cleanup_tmp_directories=True
                )
                self._manager = ocp.CheckpointManager(f"{root}/checkpoints", options=options)
            self.step: int = self._manager.latest_step() or 0
            if self.step > job.settings["steps"]:
                cure = "Give --resume more --steps or --epochs" if job.may_extend else "Move it elsewhere"
                raise InputError(f"{self.name}/checkpoints/{self.step} is past the run's last step. {cure}.")
            self.position: dict[str, Any] = {}
            """What the last checkpoint says of the place in the data, and of the best step."""
            if self.step:
                self.position = self._restore(position=ocp.args.JsonRestore())["position"]
            if best := self.position.get("best"):
                self._retention.best = Best(**best)
            self._retention.pinned = set(self.position.get("pinned", ()))
            if self.position.get("stopped_early"):
                self._retention.pinned.add(self.step)
            with hosts.failing_together(), self._saving():
                if hosts.is_first():
                    self._note_job()
                    self._metrics = stack.enter_context(contextlib.closing(MetricsLog(self._local, self.step)))
            # All hosts must agree on which checkpoints to delete.
            self._retention.pinned = set(hosts.gather(list(self._retention.pinned))[0])
            try:
                yield
            finally:
                with self._saving():
                    self._manager.wait_until_finished()
                    self._manager.close()
                    self._publish()

    def restore(self, abstract: TrainState, on_host: bool) -> TrainState:
        """Restores the last checkpoint into the given shardings, whatever devices wrote it."""
        target = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), abstract) if on_host else abstract
        items = {
            name: ocp.args.PyTreeRestore(
                tree, restore_args=ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=name == "weights"
            )
            for name, tree in target._asdict().items()
        }
        restored = self._restore(**items)
        return TrainState(restored["weights"], restored["optimizer"])

    def _restore(self, **items: Any) -> Any:
        try:
            return self._manager.restore(self.step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax wraps what TensorStore raises in plain exceptions.
            raise InputError(
                f"Cannot read {self.name}/checkpoints/{self.step} ({str(error)[:200]}). "
                "Move that folder away to resume from the one before."
            ) from error

    def save(
        self, step: int, state: TrainState, constants: Arrays, position: dict[str, Any], best: Best | None
    ) -> None:
        """Saves asynchronously. It returns once the arrays are on the host, and training goes on meanwhile."""
        weights, optimizer = jax.tree.map(_one_replica_if_small, (state.weights | constants, state.optimizer))
        self._retention.set_best(best)
        retained = {"best": best._asdict() if best else None, "pinned": sorted(self._retention.pinned)}
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), weights)
        items = ocp.args.Composite(
            weights=ocp.args.PyTreeSave(weights, save_args=chunked),
            optimizer=ocp.args.PyTreeSave(optimizer),
            position=ocp.args.JsonSave(position | retained),
        )
        with hosts.failing_together():
            if hosts.is_first():
                self._require_lock()
        with self._saving():
            self._manager.save(step, args=items, force=True)
            self._publish()

    @property
    def tensorboard(self) -> Path:
        """The local folder for profiles. For a URL, the first host's is uploaded with the next checkpoint."""
        return self._local / "tensorboard"

    def log(self, step: int, values: dict[str, Any]) -> None:
        if hosts.is_first():
            with self._saving():
                self._metrics.write(step, values)

    def _begin(self, notes: dict[str, Any], files: dict[str, bytes]) -> None:
        settings = self._job.settings | self._fingerprints
        if not self._names:
            self._model.warn_of_user_heads("the run")
            write_record(self._local, notes, settings)
        note_code(self._local, self._job.code, {name: settings[name] for name in _NAMES_OF_CODE})
        if not self._described_in:
            write_sidecars(self._model, self._local)
        for name, content in files.items():
            with atomic_write(self._local / name) as scratch:
                scratch.write_bytes(content)
        if self._remote:
            self._remote.upload(first=RUN_FILE)

    def _note_job(self) -> None:
        note_job(self._local, self._job, self.step)
        record = Settings.read(self._local / RUN_FILE)
        self.id = record.text("id")
        self.settings = record.section("settings").values
        self._retention.pinned |= final_steps(record)
        if self._remote:  # Now, since a checkpoint past the recorded last step would not resume.
            self._remote.upload()

    def _join(self) -> None:
        """Checks on another host that it sees the record which the first host has written."""
        self.check(self._job)
        if not self._names:
            raise InputError(
                f"{self.name} is not the same folder on every host. Give --out a gs:// URL or a shared file system."
            )

    def _publish(self) -> None:
        if hosts.is_first():
            self._metrics.flush()
            if self._remote:
                self._require_lock()
                self._remote.upload()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot write to {self.name}: {tensorstore_message(error)[-300:]}. Earlier checkpoints are "
                "whole. Free some space or mend the permissions, and run the same command to resume."
            ) from error


def _one_replica_if_small(array: Any) -> Any:
    """Orbax has each replica write a slice, and compiles a program for each. That pays only for a large array."""
    is_small = isinstance(array, jax.Array) and array.nbytes < _SMALL_ARRAY_BYTES
    if is_small and array.is_fully_replicated and jax.process_count() == 1:
        return array.addressable_data(0)
    return array
