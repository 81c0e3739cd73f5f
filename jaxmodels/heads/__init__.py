"""Sapiens2's pose, normal, pointmap and matting tasks. Each file has one's labels, loss, results and metrics."""

from jaxmodels.heads.base import HeadTask
from jaxmodels.heads.matting import Matting
from jaxmodels.heads.normal import Normal
from jaxmodels.heads.pointmap import Pointmap
from jaxmodels.heads.pose import Pose

HEADS: dict[str, type[HeadTask]] = {"pose": Pose, "normal": Normal, "pointmap": Pointmap, "matting": Matting}
