"""`--settings`, and the pointers from other trainers' names."""

import pytest

import jaxmodels
from jaxmodels.training import trainer


class Made(BaseException):
    pass


@pytest.fixture
def config_of(run, tmp_path, monkeypatch):
    """Returns the config that `finetune` would train with."""

    def made(config):
        raise Made(config)

    def config_of(*flags, text=None):
        if text is not None:
            (tmp_path / "settings.yaml").write_text(text)
            flags = (*flags, "--settings", tmp_path / "settings.yaml")
        with pytest.raises(Made) as raised:
            run("finetune", *flags)
        return raised.value.args[0]

    monkeypatch.setattr(trainer, "Trainer", made)
    return config_of


NEEDED = "ckpt: gemma4\ndata: a.jsonl\nout: run\nsteps: 10\n"


def test_a_file_gives_what_its_flags_do(config_of):
    text = """
        ckpt: gemma4
        data: [a.jsonl, "007"]
        mix: [3, 1]
        out: no
        steps: 10
        learning_rate: 1e-4
        --lora-rank: 8
        lora-targets: [q_proj, v_proj]
        columns: {prompt: ask}
        mesh: {data: 2}
        profile: 10:12
        no-pack: true
        from-scratch: false
        dice: yes
        augment: off
        seed:
        topology: v5e-8
    """
    flags = (
        "--ckpt gemma4 --data a.jsonl --data 007 --mix 3,1 --out no --steps 10 --learning-rate 1e-4 --lora-rank 8 "
        "--lora-targets q_proj,v_proj --columns prompt=ask --mesh data=2 --profile 10:12 --no-pack --dice"
    )
    got, want = config_of(text=text), config_of(*flags.split())
    for section in ("source", "data", "job"):
        assert getattr(got, section).as_keywords() == getattr(want, section).as_keywords()
    assert got.recorded() == want.recorded()


def test_flags_override_the_file(config_of):
    config = config_of("--epochs", 2, "--data", "b.jsonl", "--pack", text=f"{NEEDED}pack: false")
    assert (config.steps, config.epochs, config.data.sources, config.batch.pack) == (0, 2, ("b.jsonl",), True)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("lr: 0.1", "line 5: `lr` is no setting. Use `learning-rate`."),
        ("lora_rnak: 1", "Use `lora-rank`."),
        ("lora: {rank: 8}", "`lora` is no setting"),
        ("steps: 20", "line 5: `steps` is set a second time"),
        ("seed: many", "line 5: `seed` cannot be used"),
        ("pack: perhaps", "`pack` cannot be used"),
        ("reward: [{a: b}]", "nested too deeply"),
        ("lora-rank: -1", "--lora-rank is -1"),
        ("seed: [1", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_by_its_key(run, tmp_path, text, phrase):
    (tmp_path / "settings.yaml").write_text(NEEDED + text)
    run("finetune", "--settings", tmp_path / "settings.yaml").assert_refused(phrase)


def test_a_file_that_is_absent_or_no_mapping(run, tmp_path):
    run("finetune", "--settings", tmp_path / "absent.yaml").assert_refused("absent.yaml")
    (tmp_path / "flags.yaml").write_text("--steps 10")
    run("plan", "--settings", tmp_path / "flags.yaml").assert_refused("holds no settings")


def test_other_trainers_names_get_a_pointer(run):
    run("finetune", "--lr", 0.1).assert_refused("Use --learning-rate.")
    run("plan", "--gradient-accumulation-steps", 4).assert_refused("Use --accumulate, which splits the batch")
    run("finetune", "--num_train_epochs=2").assert_refused("Use --epochs.")
    with pytest.raises(TypeError, match="Use 'lora_rank'"):
        jaxmodels.finetune("gemma4", data="a.jsonl", out="run", steps=1, lora_r=8)
