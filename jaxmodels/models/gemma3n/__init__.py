"""Gemma 3n, E2B and E4B: a decoder with MobileNetV5 and conformer towers. It follows transformers and timm."""

from jaxmodels.models.family import Family
from jaxmodels.models.gemma3n.config import read_config
from jaxmodels.models.gemma3n.processor import Gemma3nProcessor
from jaxmodels.models.gemma3n.tables import mmproj_table, text_only_table, transformers_table

GEMMA3N = Family(
    name="gemma3n",
    model_types=("gemma3n", "gemma3n_text"),
    read_config=read_config,
    tables={"transformers": transformers_table, "text-only": text_only_table, "mmproj": mmproj_table},
    module="jaxmodels.models.gemma3n.model:Gemma3n",
    make_processor=Gemma3nProcessor,
    starts_with_bos=True,
)
