"""How much of the devices' arithmetic and memory a run uses, as far as they tell."""

from jaxmodels.parallel.chips import chip_of
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.train_step import AnyBatch


class DeviceUsage:
    def __init__(self, compiled: CompiledStep) -> None:
        mesh = compiled.mesh
        self._compiled = compiled
        self._devices = mesh.local_devices
        chip = chip_of(self._devices[0].device_kind)
        count = compiled.devices.batch_shards if compiled.devices.pmap else mesh.size
        self._peak_flops = chip.peak_flops * count if chip else None

    def flops(self, batch: AnyBatch) -> float | None:
        """Returns the model FLOPs of a step, if the chip's peak is known. This host's rows stand for the others'."""
        if not self._peak_flops:
            return None
        compiled = self._compiled
        return compiled.count_flops(batch) * compiled.config.batch.size / compiled.local_rows.size

    def metrics(self, flops: float | None, seconds: float) -> dict[str, float]:
        """Returns the metrics for a step's line of the log."""
        metrics = {}
        if flops is not None and self._peak_flops:
            metrics["utilisation"] = flops / (seconds * self._peak_flops)
        if peak := max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self._devices):
            metrics["peak_bytes"] = peak
        return metrics
