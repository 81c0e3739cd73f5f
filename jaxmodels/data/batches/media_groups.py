"""Sorts a data set's media into groups, each of which is padded to one shape.

Each kind is a group, except that its outliers form another. Only a batch that holds an outlier has arrays for those, so
the step is compiled at most twice, and one large photo does not slow every step.
"""

from collections.abc import Sequence

import numpy as np

from jaxmodels.data.examples.shapes import MediaShapes, frame_count, value_count, widen

_OUTLIERS = " outliers"
_RARE_SHARE = 0.01


def kind_of(group: str) -> str:
    return group.removesuffix(_OUTLIERS)


def holds_outliers(group: str) -> bool:
    return group.endswith(_OUTLIERS)


class MediaGroups:
    def __init__(self, shapes: Sequence[MediaShapes], shape_ids: np.ndarray) -> None:
        """`shape_ids` has a position in `shapes` for each row that is trained on."""
        self._by_id = {shape_id: dict(shapes[shape_id]) for shape_id in np.unique(shape_ids).tolist()}
        """Each of the `shapes` that is in use, keyed by group in place of kind."""
        kinds = sorted({kind for row_shapes in self._by_id.values() for kind in row_shapes})
        for kind in kinds:
            sizes = np.array([value_count(row_shapes, kind) for row_shapes in shapes])
            largest_usual = _largest_usual_size(sizes[shape_ids])
            for row_shapes in self._by_id.values():
                if value_count(row_shapes, kind) > largest_usual:
                    row_shapes[kind + _OUTLIERS] = row_shapes.pop(kind)

        self._largest: MediaShapes = {}
        for row_shapes in self._by_id.values():
            widen(self._largest, row_shapes)
        self.names = sorted(self._largest)
        self.are_outliers = np.array([holds_outliers(name) for name in self.names], bool)
        self.frames = np.zeros((len(shapes), len(self.names)), np.int64)
        """For each position in `shapes`, how many frames of each group such a row has."""
        for shape_id, row_shapes in self._by_id.items():
            self.frames[shape_id] = [frame_count(row_shapes, name) for name in self.names]

    def groups_of(self, shape_id: int) -> dict[str, str]:
        """Returns the group that each kind of such a row's media belongs to."""
        return {kind_of(group): group for group in self._by_id[shape_id]}

    def shapes(self, capacity: np.ndarray, *, with_outliers: bool) -> MediaShapes:
        """Returns the shapes of a sequence that holds this many frames of each group."""
        return {
            name: [((count, *shape[1:]), dtype) for shape, dtype in self._largest[name]]
            for name, count in zip(self.names, capacity.tolist(), strict=True)
            if with_outliers or not holds_outliers(name)
        }


def _largest_usual_size(row_sizes: np.ndarray) -> int:
    """Takes each row's count of values of one kind. All the media of a kind that few rows have are outliers."""
    sizes = row_sizes[row_sizes > 0]
    if len(sizes) < _RARE_SHARE * len(row_sizes):
        return 0
    return 2 * int(np.quantile(sizes, 0.9, method="higher"))
