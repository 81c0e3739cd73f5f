"""An export's model card says what it is, and no file of it says where or on what it was made."""

import getpass
import re

import pytest
from huggingface_hub import ModelCard

import jaxmodels
from jaxmodels.exporting import FORMATS
from jaxmodels.training.callbacks import Validation
from tests.support import FIXTURES, edit_json, write_rows
from tests.training.rig import chat

LLAMA = FIXTURES / "llama"


def export(source, out, to="safetensors", **options):
    return jaxmodels.export(source, to=to, out=out, gap_tokens=0, **options)


def test_no_file_holds_a_path_a_name_or_a_row(shaken, copy_of, tmp_path, monkeypatch):
    home = tmp_path / "secret-person"
    home.mkdir()
    base = copy_of("llama").rename(home / "secret-base")
    edit_json(base / "config.json", lambda config: config.update(_name_or_path=str(base)))
    edit_json(base / "tokenizer_config.json", lambda config: config.update(name_or_path=str(base)))
    (base / "README.md").write_text("---\nlicense: mit\nbase_model: secret-person/secret-base\n---\nSecret notes.")
    files = [write_rows(home / f"secret-{number}.jsonl", [chat("A secret?", "A secret.")] * 2) for number in range(3)]
    monkeypatch.setattr(Validation, "measure", lambda *_: {"loss": 2.5, "loss/secret-1": 2.0, "replies": ["secret"]})
    folder = shaken(base, data=files[0], validation_data=files[1:], out=home / "secret-run", learning_rate=3e-4)

    for to in FORMATS:
        # One is measured, so that its card names the data.
        out = jaxmodels.export(folder, to=to, out=home / f"secret-{to}", gap_tokens=8 * (to == "safetensors"))
        if to == "peft":  # PEFT finds a local base by this key alone.
            edit_json(out / "adapter_config.json", lambda config: config.pop("base_model_name_or_path"))
        for file in out.iterdir():
            assert not re.search(b"secret|" + re.escape(bytes(tmp_path.parent)), file.read_bytes(), re.I), file
        card = ModelCard.load(out / "README.md")
        assert not re.search(rf"\b{re.escape(getpass.getuser())}\b", str(card))
        assert (card.data.license, card.data.base_model) == ("mit", None)
        assert all(line in card.text for line in ("| lora_rank | 3 |", "| 0.0003 |", "| validation_loss | 2.5 |"))
        assert ("tokens of the run's validation rows" in card.text) == (to == "safetensors")


@pytest.mark.parametrize(
    ("base", "repository", "licence"),
    [
        ("google/gemma-3n-E2B-it@abc123", "google/gemma-3n-E2B-it", "gemma"),
        ("Qwen/Qwen3.5-2B@abc123", "Qwen/Qwen3.5-2B", "apache-2.0"),
        ("owner/name@abc123", "owner/name", None),
        ("/gone/secret", None, None),
    ],
)
def test_the_card_names_a_hub_base_and_its_licence(shaken, tmp_path, base, repository, licence):
    folder = shaken(LLAMA, lora_rank=0, lora_alpha=None)
    edit_json(folder / "run.json", lambda record: record.update(base=base))
    card = ModelCard.load(export(folder, tmp_path / "out") / "README.md")
    assert (card.data.base_model, card.data.license) == (repository, licence)
    assert card.data.get("base_model_relation") == (repository and "finetune")
    assert ("at abc123" in card.text, "not known" in card.text) == (bool(repository), not licence)


def test_a_model_that_writes_no_text_has_a_card_with_its_terms(tmp_path):
    out = jaxmodels.export(FIXTURES / "sapiens2", to="safetensors", out=tmp_path / "out", dtype="bfloat16")
    assert out.gap is None and "Sapiens2 License" in (out / "README.md").read_text()


def test_a_lone_file_gets_its_companions_beside_it_and_replaces_none(run, tmp_path):
    (tmp_path / "mine.Modelfile").write_text("Mine.")
    command = ("export", "--ckpt", LLAMA, "--to", "gguf", "--json", "--out")
    outcome = run(*command, tmp_path / "mine.gguf")
    assert (outcome.json["card"], outcome.json["modelfile"]) == (str(tmp_path / "mine.README.md"), None)
    assert (tmp_path / "mine.Modelfile").read_text() == "Mine." and "is left as it is" in outcome.err
    run(*command, tmp_path / "new.v2.gguf")
    assert (tmp_path / "new.v2.Modelfile").read_text().startswith("FROM ./new.v2.gguf\n")
