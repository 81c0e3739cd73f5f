"""Sapiens2's segmentation, pose, normal, pointmap and matting tasks. Each file has one task's loss and metrics."""

from jaxmodels.heads.base import HeadTask
from jaxmodels.heads.matting import Matting
from jaxmodels.heads.normal import Normal
from jaxmodels.heads.pointmap import Pointmap
from jaxmodels.heads.pose import Pose

HEADS: dict[str, type[HeadTask]] = {"pose": Pose, "normal": Normal, "pointmap": Pointmap, "matting": Matting}
"""The tasks of `predict`, whose files also have their labels and results. Segmentation has a command of its own."""
