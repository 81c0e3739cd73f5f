"""Sapiens2: Meta's vision transformer for pictures of people, and its five heads."""

from jaxmodels.models.common.family import Family, NamingScheme, native_scheme
from jaxmodels.models.sapiens2.config import ARCHITECTURES, SEGMENTATION, read_config, with_classes
from jaxmodels.models.sapiens2.processor import Sapiens2Processor
from jaxmodels.models.sapiens2.recognition import recognise
from jaxmodels.models.sapiens2.tables import mlx_table, original_table, transformers_table

SAPIENS2 = Family(
    name="sapiens2",
    model_types=("sapiens2",),
    read_config=read_config,
    schemes={
        "safetensors": NamingScheme("safetensors", original_table),
        "mlx": NamingScheme("mlx", mlx_table),
        "orbax": native_scheme(original_table),
    },
    module="jaxmodels.models.sapiens2.model:Sapiens2",
    make_processor=Sapiens2Processor,
    needs={"image": ("vision",), **dict.fromkeys(("segment", "predict", "finetune"), ("vision", "head"))},
    objective="segmentation",
    recognise=recognise,
    with_classes=with_classes,
    peft_table=transformers_table,
    peft_classes={"sapiens2": ARCHITECTURES[SEGMENTATION], **ARCHITECTURES},
)
