"""The benchmarks that `--task` knows by name: where their data is, and which class prompts and scores them."""

from dataclasses import dataclass

from jaxmodels.settings import split_names


@dataclass(frozen=True)
class Benchmark:
    task: str
    """The class, by name, so that the command line can list the benchmarks without importing JAX."""
    medium: str
    hub_id: str
    split: str
    max_new_tokens: int
    unread: str
    """Its columns that `Row` need not account for."""
    columns: str | None = None
    """Those of its columns that go by no usual name, as `--columns` takes them."""
    subsets: tuple[str, ...] = ()
    """What is read without `--subset`."""
    pooled: bool = False
    """Whether those subsets make one score together, and not one each."""


_MMMU_SUBJECTS = split_names(
    "Accounting, Agriculture, Architecture_and_Engineering, Art, Art_Theory, Basic_Medical_Science, Biology, "
    "Chemistry, Clinical_Medicine, Computer_Science, Design, Diagnostics_and_Laboratory_Medicine, Economics, "
    "Electronics, Energy_and_Power, Finance, Geography, History, Literature, Manage, Marketing, Materials, Math, "
    "Mechanical_Engineering, Music, Pharmacy, Physics, Psychology, Public_Health, Sociology"
)

NAMED_TASKS = {
    "mmmu": Benchmark(
        task="mmmu:Mmmu",
        medium="image",
        hub_id="MMMU/MMMU",
        split="validation",
        max_new_tokens=512,
        columns="choices=options",
        unread="id, explanation, img_type, topic_difficulty, subfield, question_type, "
        "image_1, image_2, image_3, image_4, image_5, image_6, image_7",
        subsets=_MMMU_SUBJECTS,
        pooled=True,
    ),
    "chartqa": Benchmark(
        task="chartqa:ChartQa",
        medium="image",
        hub_id="HuggingFaceM4/ChartQA",
        split="test",
        max_new_tokens=512,
        columns="answer=label",
        unread="human_or_machine",
    ),
    "docvqa": Benchmark(
        task="docvqa:DocVqa",
        medium="image",
        hub_id="lmms-lab-encoder/DocVQA",
        split="validation",
        max_new_tokens=128,
        unread="questionId, question_types, docId, ucsf_document_id, ucsf_document_page_no, data_split",
        subsets=("DocVQA",),
        pooled=True,
    ),
    "librispeech": Benchmark(
        task="speech:LibriSpeech",
        medium="audio",
        hub_id="openslr/librispeech_asr",
        split="test",
        max_new_tokens=256,
        unread="file, speaker_id, chapter_id, id",
        subsets=("clean", "other"),
    ),
    "fleurs": Benchmark(
        task="speech:Fleurs",
        medium="audio",
        hub_id="google/fleurs",
        split="test",
        max_new_tokens=256,
        unread="id, num_samples, path, raw_transcription, gender, lang_id, language, lang_group_id",
        subsets=("en_us",),
    ),
}
