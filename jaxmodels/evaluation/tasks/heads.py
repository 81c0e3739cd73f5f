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
        task = HEADS[self.head](runner.checkpoint)
        self._task = task
        batch_size = runner.batch_size(self.options.batch_size)
        scores = []
        samples = []
        for batch in batches(self.readable(runner), batch_size, "Predicting", "picture"):
            pictures = [load_image(example.image) for example in batch]
            labels = [
                task.labels(example.row, example.answer, picture.size)
                for example, picture in zip(batch, pictures, strict=True)
            ]
            subjects = list(map(task.labelled_subject, pictures, labels))
            predictions = task.predict(runner, subjects, batch_size)
            for example, prediction, picture_labels in zip(batch, predictions, labels, strict=True):
                score = task.score(prediction, picture_labels)
                scores.append(score)
                numbers = {key: value for key, value in score.items() if isinstance(value, Real)}
                samples.append({"row": example.row.place} | numbers)
        return Result(task.metrics(scores), samples)


class PoseEvaluation(_HeadEvaluation):
    head = "pose"


class NormalEvaluation(_HeadEvaluation):
    head = "normal"


class PointmapEvaluation(_HeadEvaluation):
    head = "pointmap"


class MattingEvaluation(_HeadEvaluation):
    head = "matting"
