"""How much of the devices' arithmetic and memory a run uses, as far as they tell."""

from jaxmodels.parallel.chips import chip_of
from jaxmodels.training.compiled_step import CompiledStep
from jaxmodels.training.step import Batch


class DeviceUsage:
    def __init__(self, compiled: CompiledStep) -> None:
        mesh = compiled.devices.mesh
        assert mesh is not None
        self._compiled = compiled
        self._devices = mesh.local_devices
        chip = chip_of(self._devices[0].device_kind)
        count = compiled.devices.batch_shards if compiled.devices.pmap else mesh.size
        self._peak_flops = chip and chip.peak_flops * count

    def flops(self, batch: Batch) -> float | None:
        """Returns the model FLOPs of a step, if the chip's peak is known. This host's rows stand for the others'."""
        if not self._peak_flops:
            return None
        compiled = self._compiled
        return compiled.count_flops(batch) * compiled.step.recipe.batch_size / compiled.local_rows.size

    def values(self, flops: float | None, seconds: float) -> dict[str, float]:
        """Returns the values for a step's line of the log."""
        values = {}
        if flops is not None and self._peak_flops:
            values["utilisation"] = flops / (seconds * self._peak_flops)
        if peak := max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self._devices):
            values["peak_bytes"] = peak
        return values
