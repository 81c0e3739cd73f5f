"""The `eval` task of each head."""

from numbers import Real
from typing import Any, ClassVar

from jaxmodels.data.rows.row import Row
from jaxmodels.evaluation.task import Result, batches
from jaxmodels.evaluation.tasks.pictures import PictureTask
from jaxmodels.heads import HEADS, HeadTask
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.pictures.image import ImageSource, load_image


class _HeadEvaluation(PictureTask):
    uses = ("predict",)
    head: ClassVar[str]
    _task: HeadTask

    def parse(self, row: Row) -> tuple[ImageSource, Any]:
        return row.medium("image"), HEADS[self.head].label_sources(row)

    def check(self, runner: Runner, row: Row, answer: Any, size: tuple[int, int]) -> None:
        self._task.labels(row, answer, size)

    def run(self, runner: Runner) -> Result:
        self._task = task = HEADS[self.head](runner.checkpoint)
        size = runner.batch_size(self.options.batch_size)
        scores = []
        samples = []
        for batch in batches(self.readable(runner), size, "Predicting", "picture"):
            pictures = [load_image(file) for _, file, _ in batch]
            labels = [task.labels(row, own, each.size) for (row, _, own), each in zip(batch, pictures, strict=True)]
            predictions = task.predict(runner, list(map(task.labelled_subject, pictures, labels)), size)
            for (row, *_), score in zip(batch, map(task.score, predictions, labels), strict=True):
                scores.append(score)
                samples.append(
                    {"row": row.place} | {key: each for key, each in score.items() if isinstance(each, Real)}
                )
        return Result(task.metrics(scores), samples)


class PoseEvaluation(_HeadEvaluation):
    head = "pose"


class NormalEvaluation(_HeadEvaluation):
    head = "normal"


class PointmapEvaluation(_HeadEvaluation):
    head = "pointmap"


class MattingEvaluation(_HeadEvaluation):
    head = "matting"
