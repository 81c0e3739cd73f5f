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


class MediaGroups:
    def __init__(
        self, shapes: Sequence[MediaShapes], shape_ids: np.ndarray, *, set_outliers_apart: bool = True
    ) -> None:
        """`shape_ids` has a position in `shapes` for each row that is trained on."""
        self._by_id = {each: dict(shapes[each]) for each in np.unique(shape_ids).tolist()}
        kinds = sorted({kind for each in self._by_id.values() for kind in each})
        if set_outliers_apart:
            for kind in kinds:
                sizes = np.array([value_count(each, kind) for each in shapes])[shape_ids]
                sizes = sizes[sizes > 0]
                is_rare = len(sizes) < _RARE_SHARE * len(shape_ids)
                largest_usual = 0 if is_rare else 2 * np.quantile(sizes, 0.9, method="higher")
                for each in self._by_id.values():
                    if value_count(each, kind) > largest_usual:
                        each[kind + _OUTLIERS] = each.pop(kind)
        self._largest: MediaShapes = {}
        for each in self._by_id.values():
            widen(self._largest, each)
        self.names = sorted(self._largest)
        self.are_outliers = np.array([name.endswith(_OUTLIERS) for name in self.names], bool)
        self.frames = np.zeros((len(shapes), len(self.names)), np.int64)
        """For each position in `shapes`, how many frames of each group such a row has."""
        for number, each in self._by_id.items():
            self.frames[number] = [frame_count(each, name) for name in self.names]

    def groups_of(self, shape_id: int) -> dict[str, str]:
        """Returns the group that each kind of such a row's media belongs to."""
        return {kind_of(group): group for group in self._by_id[shape_id]}

    def shapes(self, capacity: np.ndarray, *, with_outliers: bool) -> MediaShapes:
        """Returns the shapes of a sequence that holds this many frames of each group."""
        return {
            name: [((count, *shape[1:]), dtype) for shape, dtype in self._largest[name]]
            for name, count in zip(self.names, capacity.tolist(), strict=True)
            if with_outliers or name == kind_of(name)
        }
