"""The blocks of a MobileNetV5, and which of them repeat."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxmodels.settings import Settings


@dataclass(frozen=True)
class EdgeSpec:
    inputs: int
    intermediate_size: int
    outputs: int
    stride: int
    skip: bool
    kernel: int


@dataclass(frozen=True)
class InvertedSpec:
    inputs: int
    intermediate_size: int
    outputs: int
    stride: int = 1
    skip: bool = False
    start_kernel: int = 0
    """The size of the depthwise convolution before the expansion, or 0 if there is none."""
    mid_kernel: int = 0
    layer_scale: bool = True


@dataclass(frozen=True)
class MultiQuerySpec:
    inputs: int
    outputs: int
    skip: bool
    heads: int
    key_size: int
    value_size: int
    kv_stride: int
    kernel: int


BlockSpec = EdgeSpec | InvertedSpec | MultiQuerySpec


@dataclass(frozen=True)
class RepeatedBlocks:
    """Blocks that follow each other `repeats` times."""

    blocks: tuple[BlockSpec, ...]
    repeats: int


@dataclass(frozen=True)
class MobileNetSpec:
    stem: int
    stages: tuple[tuple[RepeatedBlocks, ...], ...]
    fusion: InvertedSpec
    resolution: int

    @property
    def hidden_size(self) -> int:
        return self.fusion.outputs


def read_mobilenet(vision: Settings) -> MobileNetSpec:
    """Reads the released tower, or the one that timm's `model_args` describe."""
    vision.require_one_of("architecture", "mobilenetv5_300m_enc")
    vision.require_one_of("hidden_size", 2048)
    arguments = vision.section("model_args")
    for key in arguments.values.keys() - {"block_args", "stem_size", "msfa_output_resolution"}:
        arguments.require_one_of(key, None)
    channels = stem = arguments.integer("stem_size", 64)
    stages = []
    stage_channels = []
    for number, stage in enumerate(arguments.list_of("block_args", list, _released_blocks())):
        blocks: list[BlockSpec] = []
        for values in stage:
            block = Settings(values, arguments.source, f"{arguments.prefix}block_args.{number}.{len(blocks)}.")
            blocks.append(_read_block(block, channels, is_first=not blocks))
            channels = blocks[-1].outputs
        stages.append(tuple(_runs(tuple(blocks))))
        stage_channels.append(channels)
    fused_channels = sum(stage_channels[-2:])
    fusion = InvertedSpec(fused_channels, _rounded(2 * fused_channels), 2048, layer_scale=False)
    return MobileNetSpec(stem, tuple(stages), fusion, arguments.integer("msfa_output_resolution", 16))


def _released_blocks() -> list[list[dict[str, Any]]]:
    def edge(stride: int) -> dict[str, Any]:
        return {"block_type": "er", "out_chs": 128, "exp_ratio": 4, "exp_kernel_size": 3, "stride": stride}

    def inverted(channels: int, ratio: int, start: int = 0, stride: int = 1) -> dict[str, Any]:
        kernels = {"dw_kernel_size_start": start, "dw_kernel_size_mid": 5 if stride > 1 else 0}
        return {"block_type": "uir", "out_chs": channels, "exp_ratio": ratio, "stride": stride, **kernels}

    def attention(channels: int, heads: int, head_dim: int, kv_stride: int) -> list[dict[str, Any]]:
        sizes = {"num_heads": heads, "key_dim": head_dim, "value_dim": head_dim, "kv_stride": kv_stride}
        return [{"block_type": "mqa", "out_chs": channels, **sizes}, inverted(channels, 2)]

    return [
        [edge(2), edge(1), edge(1)],
        [inverted(256, 6, 3, stride=2)] + 2 * [inverted(256, 4, 5), inverted(256, 4, 3)],
        [inverted(640, 6, 5, stride=2)]
        + 7 * [inverted(640, 4, 5)]
        + [inverted(640, 1)]
        + 14 * attention(640, 12, 64, 2),
        [inverted(1280, 6, 5, stride=2)] + 19 * attention(1280, 16, 96, 1),
    ]


def _read_block(block: Settings, inputs: int, is_first: bool) -> BlockSpec:
    block.require_one_of("block_type", "er", "uir", "mqa")
    block.require_one_of("act_layer", None)
    block.require_one_of("pw_kernel_size", 1)
    for absent in ("se_ratio", "force_in_chs", "dw_kernel_size_end"):
        block.require_one_of(absent, 0)
    kind = block.text("block_type")
    outputs = _rounded(block.integer("out_chs"))
    stride = block.integer("stride", 1) if is_first else 1  # timm strides only a stage's first block.
    skip = inputs == outputs and stride == 1 and not block.flag("noskip", False)
    if kind == "mqa":
        block.require_one_of("stride", 1)
        return MultiQuerySpec(
            inputs,
            outputs,
            skip,
            heads=block.integer("num_heads"),
            key_size=block.integer("key_dim"),
            value_size=block.integer("value_dim"),
            kv_stride=block.integer("kv_stride", 1),
            kernel=block.integer("dw_kernel_size", 3),
        )
    intermediate_size = _rounded(inputs * block.number("exp_ratio"))
    if kind == "er":
        return EdgeSpec(inputs, intermediate_size, outputs, stride, skip, block.integer("exp_kernel_size"))
    start_kernel = block.integer("dw_kernel_size_start", 0, least=0)
    mid_kernel = block.integer("dw_kernel_size_mid", 0, least=0)
    return InvertedSpec(inputs, intermediate_size, outputs, stride, skip, start_kernel, mid_kernel)


def _rounded(channels: float) -> int:
    """Rounds to the nearest multiple of 8 that loses no more than a tenth, as timm does."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def _runs(blocks: tuple[BlockSpec, ...]) -> Iterator[RepeatedBlocks]:
    """Greedily finds repeats of one block or of a pair."""
    while blocks:
        run = RepeatedBlocks(blocks[:1], 1)
        for period in (1, 2):
            repeats = 1
            while blocks[repeats * period :][:period] == blocks[:period]:
                repeats += 1
            if repeats > run.repeats:
                run = RepeatedBlocks(blocks[:period], repeats)
        yield run
        blocks = blocks[len(run.blocks) * run.repeats :]
