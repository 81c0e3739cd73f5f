"""What a run minimises. Each objective has a file here, and a line in `OBJECTIVES`."""

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.heads import HEADS
from jaxmodels.training.config.objectives import SFTConfig
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.custom import CustomObjective
from jaxmodels.training.objectives.distillation import DistillationObjective
from jaxmodels.training.objectives.heads import HeadObjective
from jaxmodels.training.objectives.next_token import NextTokenObjective
from jaxmodels.training.objectives.policy_gradient import PolicyGradientObjective
from jaxmodels.training.objectives.preference import PreferenceObjective
from jaxmodels.training.objectives.reconstruction import ReconstructionObjective
from jaxmodels.training.objectives.segmentation import SegmentationObjective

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


def objective_for(checkpoint: Checkpoint, config: TrainingConfig, *, reads_weights: bool = True) -> Objective:
    name = config.objective.name
    if isinstance(config.objective, SFTConfig):
        # Supervised training means something else in each kind of model, so the model names the objective.
        name = "custom" if config.objective.loss else checkpoint.task or checkpoint.family.objective
    return OBJECTIVES[name](checkpoint, config, reads_weights)
