"""What adapter_config.json says of each module, with names matched as PEFT matches them."""

import json
import math
import re
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.settings import Settings

MERGE_IN_PEFT = "Merge it into its base with PEFT's `merge_and_unload`, and give the result."

_HONOURED = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "init_lora_weights",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "modules_to_tie",
    "ensure_weight_tying",
    "trainable_token_indices",
    "bias",  # Trained biases are in the file, under their own names.
}
_WITHOUT_EFFECT = {
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "fan_in_fan_out",  # PEFT overrules it for every layer that these families have.
    # These only tune an option that is checked itself.
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
}
# Others, such as PiSSA, OLoRA and LoftQ, also change the base's weights, and the file does not hold that change.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    """Its methods take a module's name as the adapter's own tensors spell it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if settings.text("peft_type") != "LORA":
            self._refuse("peft_type")
        if settings.text("task_type", "CAUSAL_LM") not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
            settings.refuse("task_type", '"CAUSAL_LM" or null, since no model here has the head of another task')
        if settings.values.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            self._refuse("init_lora_weights")
        # Every variant of LoRA is off when its key is empty, so this also refuses those of a later PEFT.
        for key, value in settings.values.items():
            is_on = bool(value) or (value == {} and key.endswith("_config"))
            if is_on and key not in _HONOURED | _WITHOUT_EFFECT:
                self._refuse(key)
        self.rank = settings.integer("r", 8)
        self.keeps_head_tied = settings.flag("ensure_weight_tying", False)

    @property
    def base(self) -> str | None:
        name = self.settings.text("base_model_name_or_path", "")
        revision = self.settings.text("revision", "")
        if not name:
            return None
        return f"{name}@{revision}" if revision and not Path(name).exists() else name

    def rank_of(self, module: str) -> int:
        ranks = self.settings.section("rank_pattern")
        key = self._first_match(ranks, module)
        return ranks.integer(key) if key else self.rank

    def scaling_of(self, module: str) -> float:
        alphas = self.settings.section("alpha_pattern")
        rank = self.rank_of(module)
        key = self._first_match(alphas, module)
        alpha = alphas.number(key) if key else self.settings.number("lora_alpha", 8)
        return alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank)

    def saved_module(self, tensor: str) -> str | None:
        """Returns the module of `modules_to_save` that holds this tensor, if one does."""
        path = tensor.split(".")
        endings = self.settings.list_of("modules_to_save", str, [])
        for depth in range(1, len(path)):
            module = ".".join(path[:depth])
            if any(_ends_in(module, ending) for ending in endings):
                return module
        return None

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        """Returns the ids whose rows this module trains. A lone list is for the token embedding matrix."""
        key = "trainable_token_indices"
        if not isinstance(self.settings.values.get(key), dict):
            return self.settings.list_of(key, int, []) if _ends_in(module, "embed_tokens") else ()
        by_module = self.settings.section(key)
        return next((by_module.list_of(ending, int) for ending in by_module.values if _ends_in(module, ending)), ())

    def targets(self, module: str) -> bool:
        """Tells whether PEFT would give this module an adapter, and so read its factors."""
        if self._lists("exclude_modules", module) or self.saved_module(f"{module}.weight"):
            return False
        targets = self.settings.values.get("target_modules")
        if targets in (None, "all-linear"):
            return True
        if not self._lists("target_modules", module):
            return False
        layers = self.settings.list_of("layers_to_transform", int, [])
        if not layers or isinstance(targets, str) or module in self.settings.list_of("target_modules", str):
            return True
        stacks = self.settings.list_of("layers_pattern", str, []) or (r"[^.]+",)
        numbered = (self._match(rf"(?:.*?\.)??(?:{stack})\.(?P<layer>\d+)\..*", module) for stack in stacks)
        return any(int(match["layer"]) in layers for match in numbered if match)

    def _lists(self, key: str, module: str) -> bool:
        """A lone string is a regular expression, and a list holds the ends of names."""
        pattern = self.settings.values.get(key)
        if isinstance(pattern, str):
            return bool(self._match(pattern, module))
        return any(_ends_in(module, ending) for ending in self.settings.list_of(key, str, []))

    def _first_match(self, patterns: Settings, module: str) -> str | None:
        return next((key for key in patterns.values if self._match(rf"(.*\.)?({key})", module)), None)

    def _match(self, pattern: str, module: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, module)
        except re.error as error:
            raise InputError(
                f"{self.settings.source}: {pattern} is no regular expression ({error}). Mend it."
            ) from error

    def _refuse(self, key: str) -> None:
        value = json.dumps(self.settings.values[key])[:80]
        raise InputError(f"{self.settings.source}: `{key}` is {value}, and only plain LoRA is read. {MERGE_IN_PEFT}")


def _ends_in(module: str, end: str) -> bool:
    return f".{module}".endswith(f".{end}")
