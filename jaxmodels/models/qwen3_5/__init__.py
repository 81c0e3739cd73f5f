"""Qwen3.5, dense and with experts: a decoder of Gated DeltaNet and attention layers, and a vision tower."""

from pathlib import Path

from jaxmodels.models.common.family import LANGUAGE_NEEDS, Family, NamingScheme, native_scheme
from jaxmodels.models.qwen3_5.config import WITH_TOWER, read_config
from jaxmodels.models.qwen3_5.gguf import GGUF
from jaxmodels.models.qwen3_5.mmproj import mmproj_table
from jaxmodels.models.qwen3_5.processor import QwenProcessor
from jaxmodels.models.qwen3_5.tables import TOWER_NAMES, recognise, release_table, without_draft_head

QWEN3_5 = Family(
    name="qwen3_5",
    model_types=("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    read_config=read_config,
    schemes={
        "safetensors": NamingScheme("safetensors", release_table),
        "orbax": native_scheme(release_table),
        "mmproj": NamingScheme("gguf", mmproj_table),
    },
    module="jaxmodels.models.qwen3_5.model:Qwen",
    make_processor=QwenProcessor,
    default_template=Path(__file__).with_name("template.jinja").read_text(),
    needs={use: parts for use, parts in LANGUAGE_NEEDS.items() if use != "audio"},
    recognise=recognise,
    tower_names={"vision": TOWER_NAMES},
    projector_modules=("vision_encoder.merger_norm", "vision_encoder.merger"),
    gguf=GGUF,
    architectures=WITH_TOWER,
    peft_classes=WITH_TOWER,
    without_unread=without_draft_head,
)
