"""What a run minimises. Each objective has a file here, and a line in `OBJECTIVES`."""

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.heads import HEADS
from jaxmodels.training.ingredients import Ingredients
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.custom import CustomObjective
from jaxmodels.training.objectives.distillation import DistillationObjective
from jaxmodels.training.objectives.heads import HeadObjective
from jaxmodels.training.objectives.next_token import NextTokenObjective
from jaxmodels.training.objectives.policy_gradient import PolicyGradientObjective
from jaxmodels.training.objectives.preference import PreferenceObjective
from jaxmodels.training.objectives.reconstruction import ReconstructionObjective
from jaxmodels.training.objectives.segmentation import SegmentationObjective
from jaxmodels.training.recipe import Recipe

OBJECTIVES: dict[str, type[Objective]] = {
    "next-token": NextTokenObjective,
    "dpo": PreferenceObjective,
    "grpo": PolicyGradientObjective,
    "distill": DistillationObjective,
    "custom": CustomObjective,
    "segmentation": SegmentationObjective,
    **dict.fromkeys(HEADS, HeadObjective),
    "reconstruction": ReconstructionObjective,
}


def objective_for(checkpoint: Checkpoint, recipe: Recipe, ingredients: Ingredients | None = None) -> Objective:
    """Supervised training means something else in each kind of model, so its family names the objective."""
    supervised = "custom" if recipe.loss else checkpoint.task or checkpoint.family.objective
    make = OBJECTIVES[supervised if recipe.objective == "sft" else recipe.objective]
    return make(checkpoint, recipe, ingredients or Ingredients())
