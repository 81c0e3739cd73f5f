"""`generate_batch` as it was with static batches, from a copy of that release."""

import sys

from benchmarks.worker import Job, Timings, serve, timed_mix


def mixed_lengths(job: Job) -> Timings:
    sys.path.insert(0, job["release"])
    import jaxmodels

    assert jaxmodels.__file__.startswith(job["release"])
    model = jaxmodels.load(job["folder"], dtype=job["dtype"])
    slots = job["slots"]

    def answer(prompts: list[str], lengths: list[int]) -> None:
        # It has one length for a call. A batch runs until its longest reply ends, whatever the others do.
        for start in range(0, len(prompts), slots):
            longest = max(lengths[start : start + slots])
            batch = prompts[start : start + slots]
            replies = model.generate_batch(batch, raw=True, temperature=0, batch_size=slots, max_new_tokens=longest)
            assert {len(reply.token_ids) for reply in replies} == {longest}

    return timed_mix(answer, job)


if __name__ == "__main__":
    serve({"mixed_lengths": mixed_lengths}, "jax", "flax")
