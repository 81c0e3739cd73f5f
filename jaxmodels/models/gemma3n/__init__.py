"""Gemma 3n, E2B and E4B: a decoder with MobileNetV5 and conformer towers. It follows transformers and timm."""

from jaxmodels.inputs.text.template import gemma_template
from jaxmodels.models.common.family import Family, NamingScheme, native_scheme
from jaxmodels.models.gemma3n.config import read_config
from jaxmodels.models.gemma3n.gemma_package import STAND_IN_TOWER, gemma_package_table, text_settings
from jaxmodels.models.gemma3n.gguf import GGUF
from jaxmodels.models.gemma3n.mmproj import mmproj_table
from jaxmodels.models.gemma3n.processor import Gemma3nProcessor, token_roles
from jaxmodels.models.gemma3n.tables import mlx_table, transformers_table

GEMMA3N = Family(
    name="gemma3n",
    model_types=("gemma3n", "gemma3n_text"),
    read_config=read_config,
    schemes={
        "safetensors": NamingScheme("safetensors", transformers_table),
        "orbax": native_scheme(transformers_table),
        "mlx-vlm": NamingScheme("mlx", mlx_table),
        "mmproj": NamingScheme("gguf", mmproj_table),
        "gemma package": NamingScheme("orbax", gemma_package_table, text_settings, ignored=STAND_IN_TOWER),
    },
    module="jaxmodels.models.gemma3n.model:Gemma3n",
    make_processor=Gemma3nProcessor,
    projector_modules=(
        "embed_vision.soft_embedding_norm",
        "embed_vision.embedding_projection",
        "embed_audio.soft_embedding_norm",
        "embed_audio.embedding_projection",
    ),
    starts_with_bos=True,
    token_roles=token_roles,
    transformers_limit=Gemma3nProcessor.transformers_limit,
    gguf=GGUF,
    architectures={"gemma3n": "Gemma3nForConditionalGeneration"},
    default_template=gemma_template("<start_of_turn>", "<end_of_turn>", "<{}_soft_token>", system_turn=False),
)
