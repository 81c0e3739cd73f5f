"""Sapiens2's config, in transformers' form or in that of the early MLX exports."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxmodels.errors import InputError
from jaxmodels.inputs.pictures.masks import UNLABELLED
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.common.config import ModelConfig
from jaxmodels.models.sapiens2.keypoints import KEYPOINTS
from jaxmodels.settings import Settings

_LIMBS = ("Foot", "Hand", "Lower_Arm", "Lower_Leg", "Shoe", "Sock", "Upper_Arm", "Upper_Leg")
BODY_PARTS = (
    "Background",
    "Apparel",
    "Eyeglass",
    "Face_Neck",
    "Hair",
    *(f"Left_{limb}" for limb in _LIMBS),
    "Lower_Clothing",
    *(f"Right_{limb}" for limb in _LIMBS),
    "Torso",
    "Upper_Clothing",
    "Lower_Lip",
    "Upper_Lip",
    "Lower_Teeth",
    "Upper_Teeth",
    "Tongue",
)
SEGMENTATION = "segmentation"
ARCHITECTURES = {
    SEGMENTATION: "Sapiens2ForSemanticSegmentation",
    "pose": "Sapiens2ForPoseEstimation",
    "normal": "Sapiens2ForNormalEstimation",
    "pointmap": "Sapiens2ForPointmapEstimation",
    "matting": "Sapiens2ForImageMatting",
}
"""Each head's task, with its class in transformers."""
_CHANNELS = {"normal": 3, "pointmap": 3, "matting": 4}
_RELEASED_HEAD = {"upsample_out_channels": [512, 256, 128, 64], "conv_out_channels": [64, 64]}
_EARLY_KEYS = {
    "embed_dims": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "feedforward_channels": "intermediate_size",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "n_storage_tokens": "num_register_tokens",
    "rope_base": "rope_theta",
    "mhsa_early": "num_first_full_attention_layers",
    "mhsa_late": "num_last_full_attention_layers",
}


@dataclass(frozen=True)
class BackboneConfig:
    hidden_size: int
    intermediate_size: int
    patch: int
    registers: int
    runs: tuple[tuple[AttentionSpec, int], ...]
    """Each run of identical blocks, with its length. The middle run has fewer key heads."""
    periods: tuple[float, ...]
    """The RoPE periods, for a checkpoint that stores none."""
    norm_eps: float


@dataclass(frozen=True)
class ScaleConfig:
    """The pointmap head's branch for the scale: convolutions of these widths, and then linear layers of these sizes."""

    widths: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class HeadConfig:
    widths: tuple[int, ...]
    """The backbone's hidden size, and then each layer's output channels."""
    doublings: int
    """How many of the layers, from the first, double the resolution."""
    classes: tuple[str, ...]
    """The name of each output channel, such as a class or a keypoint."""
    shuffles: bool
    """Whether it has 3 by 3 convolutions and doubles by pixel shuffle, and not by transposed convolutions."""
    scale: ScaleConfig | None


@dataclass(frozen=True)
class Sapiens2Config(ModelConfig):
    vision: BackboneConfig | None
    head: HeadConfig | None
    image_size: tuple[int, ...]
    task: str | None

    def allows(self, use: str) -> bool:
        if self.task is None:
            return True
        lacked_use = "predict" if self.task == SEGMENTATION else "segment"
        return use != lacked_use


def task_of(settings: Settings) -> str:
    described = " ".join([*settings.list_of("architectures", str, []), settings.text("task", "")]).lower()
    return next((task for task in ARCHITECTURES if task in described), SEGMENTATION)


def transformers_form(settings: Settings) -> Settings:
    """Returns the settings with each layer's key heads spelt out, since transformers' default is not the releases'."""
    if settings.section("backbone_config"):
        settings = _from_early_mlx_form(settings)
    heads = settings.integer("num_attention_heads", 16)
    depth = settings.integer("num_hidden_layers", 24)
    first_full = settings.integer("num_first_full_attention_layers", 8, least=0)
    last_full = settings.integer("num_last_full_attention_layers", 8, least=0)
    middle_kv_heads = settings.integer("num_key_value_attention_heads", max(heads // 2, 1))
    default = [middle_kv_heads if first_full <= layer < depth - last_full else heads for layer in range(depth)]
    key = "num_key_value_heads_per_layer"
    return settings.updated({key: list(settings.list_of(key, int, default, count=depth))})


def _from_early_mlx_form(settings: Settings) -> Settings:
    backbone = settings.section("backbone_config")
    backbone.require_one_of("rope_normalize_coords", "separate")
    backbone.require_one_of("final_norm", True)
    head = settings.section("head_config")
    task = task_of(settings)
    renamed = {new: backbone.values[old] for old, new in _EARLY_KEYS.items() if old in backbone}
    settings = settings.updated(renamed, without=("backbone_config", "head_config", "size", "task"))
    if "deconv_out_channels" not in head or task != SEGMENTATION:
        return settings
    channels = {
        "upsample_out_channels": list(head.list_of("deconv_out_channels", int, [])),
        "conv_out_channels": list(head.list_of("conv_out_channels", int, [])),
    }
    settings = settings.updated({"head_config": channels})
    return with_classes(settings, default_class_names(head.integer("num_classes")))


def default_class_names(count: int, task: str = SEGMENTATION) -> Sequence[str]:
    released = KEYPOINTS if task == "pose" else BODY_PARTS
    return released if count == len(released) else [f"LABEL_{number}" for number in range(count)]


def with_classes(settings: Settings, names: Sequence[str]) -> Settings:
    """Names a segmentation head's classes, or a pose head's keypoints."""
    task = task_of(settings)
    has_repeats = len(set(names)) < len(names)
    if task in _CHANNELS:
        raise InputError(f"Sapiens2's {task} head has no classes. Leave out --classes.")
    if task == "pose" and has_repeats:
        raise InputError("Two keypoints have the same name. Give each its own.")
    if task == SEGMENTATION and (has_repeats or not 2 <= len(names) <= UNLABELLED):
        raise InputError(f"There are {len(names)} classes. Give 2 to {UNLABELLED} different names.")
    head = dict(settings.section("head_config").values or _RELEASED_HEAD)
    labels = {str(number): name for number, name in enumerate(names)}
    values = {"architectures": [ARCHITECTURES[task]], "head_config": head, "id2label": labels}
    return settings.updated(values, without=("label2id", "num_labels", "flip_pairs"))


def without_head(settings: Settings) -> Settings:
    return settings.updated({"architectures": ["Sapiens2Model"]}, without=("head_config", "id2label", "label2id"))


def read_config(settings: Settings) -> Sapiens2Config:
    settings = transformers_form(settings)
    for key in ("use_gated_mlp", "use_qk_norm", "query_bias", "key_bias", "value_bias", "proj_bias", "mlp_bias"):
        settings.require_one_of(key, True)
    settings.require_one_of("hidden_act", "silu")
    backbone = _backbone(settings)
    # transformers writes its own default of 224 into the config of a model that takes 1024 by 768.
    sized = settings.updated({}, without=["image_size"] if settings.values.get("image_size") == 224 else [])
    image_size = sized.list_of("image_size", int, [1024, 768], count=2)
    if not settings.section("head_config"):
        return Sapiens2Config(backbone, None, image_size, None)
    task = task_of(settings)
    return Sapiens2Config(backbone, _head(settings, task, backbone, image_size), image_size, task)


def _backbone(settings: Settings) -> BackboneConfig:
    hidden_size = settings.integer("hidden_size", 1024)
    heads = settings.integer("num_attention_heads", 16)
    kv_heads = settings.list_of("num_key_value_heads_per_layer", int)
    head_dim = hidden_size // heads
    if hidden_size % (4 * heads) or any(count < 1 or heads % count for count in kv_heads):
        settings.refuse("num_attention_heads", "a divisor of a quarter of the width, and a multiple of the key heads")
    theta = settings.number("rope_theta", 100)
    eps = settings.number("rms_norm_eps", 1e-6)
    runs = []
    for count, layers in itertools.groupby(kv_heads):
        spec = AttentionSpec(hidden_size, heads, count, head_dim, theta, norm_eps=eps, bias=True)
        runs.append((spec, len(list(layers))))
    return BackboneConfig(
        hidden_size=hidden_size,
        intermediate_size=settings.integer("intermediate_size", 4096),
        patch=settings.integer("patch_size", 16),
        registers=settings.integer("num_register_tokens", 8),
        runs=tuple(runs),
        periods=tuple(theta ** (4 * k / head_dim) for k in range(head_dim // 4)),
        norm_eps=eps,
    )


def _head(settings: Settings, task: str, backbone: BackboneConfig, image_size: tuple[int, ...]) -> HeadConfig:
    head = settings.section("head_config")
    shuffles = head.flag("use_pixel_shuffle", False)
    doubling = head.list_of("upsample_out_channels", int)
    mixing = head.list_of("conv_out_channels", int, [])
    head.require_one_of("upsample_kernel_sizes", [3 if shuffles else 4] * len(doubling))
    head.require_one_of("conv_kernel_sizes", [3 if shuffles else 1] * len(mixing))
    labels = settings.section("id2label")
    channels = _CHANNELS.get(task)
    count = len(labels.values) or settings.integer("num_labels", channels or 2)
    if task == SEGMENTATION and count > UNLABELLED:
        settings.refuse("id2label", f"at most {UNLABELLED} classes")
    if channels not in (None, count):
        settings.refuse("id2label", f"{channels} labels, one for each channel of the {task} head")
    names = [labels.text(str(number), f"LABEL_{number}") for number in range(count)]
    unnamed = all(name.startswith("LABEL_") for name in names)
    has_scale = task == "pointmap" and "scale_conv_out_channels" in head
    return HeadConfig(
        widths=(backbone.hidden_size, *doubling, *mixing),
        doublings=len(doubling),
        classes=tuple(default_class_names(count, task) if unnamed else names),
        shuffles=shuffles,
        scale=_scale(head, backbone, image_size) if has_scale else None,
    )


def _scale(head: Settings, backbone: BackboneConfig, image_size: tuple[int, ...]) -> ScaleConfig:
    widths = (backbone.hidden_size, *head.list_of("scale_conv_out_channels", int))
    head.require_one_of("scale_conv_kernel_sizes", [1] * (len(widths) - 1))
    grid = [side // backbone.patch for side in image_size]
    inputs = head.integer("scale_final_input_size", flattened_size(widths, grid))
    return ScaleConfig(widths, (inputs, *head.list_of("scale_final_hidden_sizes", int, count=2), 1))


def flattened_size(widths: Sequence[int], grid: Sequence[int]) -> int:
    """Counts the values that the scale branch's convolutions leave of a grid of patches. Each halves both sides."""
    return widths[-1] * math.prod(-(-side // 2 ** (len(widths) - 1)) for side in grid)
