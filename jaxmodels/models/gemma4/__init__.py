"""Gemma 4 in all its sizes. Its module tree is DeepMind's, but for the experts. Where the references differ it follows
transformers.
"""

from jaxmodels.inputs.text.template import gemma_template
from jaxmodels.models.common.family import Family, NamingScheme
from jaxmodels.models.gemma4.config import read_config
from jaxmodels.models.gemma4.gguf import ARCHITECTURES, GGUF
from jaxmodels.models.gemma4.mmproj import mmproj_table, read_towers
from jaxmodels.models.gemma4.processor import Gemma4Processor, token_roles
from jaxmodels.models.gemma4.tables import module_table, orbax_table, recognise, transformers_table

GEMMA4 = Family(
    name="gemma4",
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    read_config=read_config,
    schemes={
        "safetensors": NamingScheme("safetensors", transformers_table),
        "orbax": NamingScheme("orbax", orbax_table),
        "mmproj": NamingScheme("gguf", mmproj_table, rearrange=read_towers),
    },
    recognise=recognise,
    peft_table=module_table,
    module="jaxmodels.models.gemma4.model:Gemma4",
    make_processor=Gemma4Processor,
    projector_modules=("embedder.mm_input_projection", "embedder.audio_input_projection"),
    starts_with_bos=True,
    token_roles=token_roles,
    transformers_limit=Gemma4Processor.transformers_limit,
    gguf=GGUF,
    architectures=ARCHITECTURES,
    default_template=gemma_template("<|turn>", "<turn|>", "<|{}|>", system_turn=True),
)
