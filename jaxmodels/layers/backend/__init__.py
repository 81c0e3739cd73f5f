"""Operations whose fastest implementation depends on the back end.

The choice follows the platform being compiled for, not the host's, since TPU programs can be compiled on a CPU.
"""

from jaxmodels.layers.backend.attention import attend
from jaxmodels.layers.backend.compiler import COMPILER_OPTIONS, gradients_together, materialized, step_compiler_options
from jaxmodels.layers.backend.convolutions import Padding, convolve, convolve_depthwise, convolve_doubled
from jaxmodels.layers.backend.cpu_attention import MASKED
from jaxmodels.layers.backend.grouped_weights import project_grouped
from jaxmodels.layers.backend.mask import AttentionMask, Lookahead, PageTable
from jaxmodels.layers.backend.matmul import contract, project, project_scaled, weighted_sum

__all__ = [
    "COMPILER_OPTIONS",
    "MASKED",
    "AttentionMask",
    "Lookahead",
    "Padding",
    "PageTable",
    "attend",
    "contract",
    "convolve",
    "convolve_depthwise",
    "convolve_doubled",
    "gradients_together",
    "materialized",
    "project",
    "project_grouped",
    "project_scaled",
    "step_compiler_options",
    "weighted_sum",
]
