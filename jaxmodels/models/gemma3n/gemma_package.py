"""The weight table for the text-only checkpoints of DeepMind's `gemma` package."""

from jaxmodels.models.gemma3n.config import Gemma3nConfig
from jaxmodels.models.gemma3n.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, native, renamed, substituting
from jaxmodels.settings import Settings

# The package's stand-in for MobileNetV5 is Gemma 3's SigLIP, which no Gemma 3n was trained with.
STAND_IN_TOWER = r"vision_encoder\.|embedder\.mm_"

_COEFFICIENT_LIMIT = 120
_NAMES = (
    (r"^(altup_\w*projection)s\.(\d+)\.w$", r"\1_\2.\1_\2"),
    (r"per_layer_embeddings", "per_layer_input_embedding"),
    (r"per_layer_model_projection", "per_layer_input_projection"),
    (r"modality_router", "modality_router.w"),
    (r"router_norm", "router_norm_layer"),
    (r"laurel\.post_laurel_norm", "post_laurel_norm"),
    (r"(mlp\.\w+)\.w$", r"\1"),
    (r"^(layer_\d+)\.(\w*per_layer_)", r"\1.per_layer_mapping.\2"),
)


def text_settings(settings: Settings) -> Settings:
    """Returns text-only settings. The package has no towers, and so none of the ids that transformers adds for them."""
    text = settings.section("text_config") if "text_config" in settings else settings
    changes = {
        "model_type": "gemma3n_text",
        "architectures": ["Gemma3nForCausalLM"],
        "vocab_size": text.integer("vocab_size_per_layer_input", 262_144),
        "eos_token_id": settings.values.get("eos_token_id", text.values.get("eos_token_id")),
    }
    return Settings({**text.values, **changes}, settings.source)


def gemma_package_table(config: Gemma3nConfig) -> WeightTable:
    table = renamed(native(transformers_table(config)), substituting(_NAMES))
    # The package limits these when it runs, and transformers when it converts them.
    return [row.replace(limit=_COEFFICIENT_LIMIT) if row.name.endswith("prediction_coefs") else row for row in table]
