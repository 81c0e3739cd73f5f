import pytest

from tests.support import FIXTURES, SQUARE, error, tiny, write_rows
from tests.training.rig import TEXT_ROWS


@pytest.mark.parametrize("flags", [("--pmap",), ("--mesh", "data=2,fsdp=2,tensor=2")])
def test_generate_and_eval_equal_one_device(run, tmp_path, flags):
    """Gemma 4 has one key head, and neither one row nor three divide over the devices."""
    gemma = ("--ckpt", FIXTURES / "gemma4", "--dtype", "float32", "--json")
    reply = run(
        "generate", *gemma, *flags, "--prompt", "Hi", "--image", SQUARE, "--temperature", 0, "--max-new-tokens", 4
    )
    assert (
        error(
            reply.json["logprobs"],
            tiny("gemma4").generate("Hi", image=SQUARE, temperature=0, max_new_tokens=4).logprobs,
        )
        < 1e-5
    )

    data = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS[:3])
    command = (
        "eval",
        "--ckpt",
        FIXTURES / "llama",
        "--dtype",
        "float32",
        "--json",
        "--task",
        "perplexity",
        "--data",
        data,
    )
    assert run(*command, *flags).json["perplexity"] == pytest.approx(run(*command).json["perplexity"], 1e-5)
