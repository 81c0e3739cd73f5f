"""A program written against release 34ba272. It uses only the public surface, and must never be changed to pass."""

import contextlib
import dataclasses
import inspect
import io
import json
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import jax
import numpy as np
import optax
import soundfile
from flax import nnx
from PIL import Image

import jaxmodels

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATA = Path(jaxmodels.__file__).parent / "evaluation/bundled"
DIGIT, CLIP, FIGURE = DATA / "digits/1739.png", DATA / "speech/03.flac", DATA / "figures/images/0.png"
QUESTION = "Which digit is this? Answer with the digit alone."
GREEDY = {"max_new_tokens": 4, "temperature": 0}


def summary(array):
    array = np.asarray(array)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "size": float(np.abs(array.astype(float)).mean())}


def language_model():
    model = jaxmodels.load("gemma4-nano", dtype="float32", quant="clamp")
    messages = [{"role": "user", "content": [{"type": "image", "image": DIGIT}, {"type": "text", "text": QUESTION}]}]
    chat = model.chat(system="Be brief.")
    turns = [chat.send(QUESTION, image=Image.open(DIGIT), **GREEDY).text, "".join(chat.stream("Again?", **GREEDY))]
    try:
        model.segment(FIGURE)
    except jaxmodels.InputError as error:
        refused = isinstance(error, ValueError)
    return {
        "about": [model.family, list(model.parts), isinstance(model, jaxmodels.Model), refused],
        "reply": dataclasses.asdict(model.generate(QUESTION, image=str(DIGIT), top_k=0, top_p=1.0, seed=1, **GREEDY)),
        "heard": model.generate("Transcribe this audio.", audio=soundfile.read(CLIP), **GREEDY).text,
        "raw": model.generate("one two", raw=True, **GREEDY).prompt_token_ids,
        "streamed": "".join(model.stream(messages, **GREEDY)),
        "batch": [reply.text for reply in model.generate_batch([messages, messages], batch_size=1, **GREEDY)],
        "chat": [turns[0], [message["role"] for message in chat.messages]],
        "embedded": [summary(model.embed(image=np.asarray(Image.open(DIGIT)))), summary(model.embed(audio=CLIP))],
        "tokens": [ids := model.tokenizer.encode("one two"), model.tokenizer.decode(ids)],
    }


def own_gradients():
    folder = FIXTURES / "llama"
    model = jaxmodels.load(
        folder, dtype="float32", config=folder / "config.json", tokenizer=folder, parts=["decoder"], mesh="tensor=2"
    )
    graph, params, rest = nnx.split(model.module, nnx.Param, ...)

    def loss(params, rest, tokens):
        logits = nnx.merge(graph, params, rest)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    tokens = np.arange(3, 21).reshape(2, 9)
    value, gradients = jax.jit(jax.value_and_grad(loss))(params, rest, tokens)
    packed = jax.jit(lambda module: module(tokens[:, :4], np.array([[0, 1, 0, 1]] * 2)))(model.module)
    return {"loss": float(value), "gradient": float(optax.tree.norm(gradients)), "packed": summary(packed)}


def picture_models():
    sapiens, unitok = (jaxmodels.load(name, dtype="float32") for name in ("sapiens2-nano", "unitok-nano"))
    codes = unitok.encode(FIGURE)
    return {
        "mask": summary(sapiens.segment(FIGURE)),
        "classes": list(sapiens.classes),
        "codes": list(codes.shape),
        "picture": summary(unitok.decode(np.ones_like(codes))),
        "embedding": summary(unitok.embed(image=FIGURE)),
    }


def command(*arguments):
    """The keys of what a command prints."""
    (script,) = entry_points(group="console_scripts", name="jaxmodels")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        script.load()([*map(str, arguments), "--json"])
    return dict.fromkeys(json.loads(out.getvalue()), True)


def commands(work):
    llama, gemma = (("--ckpt", name, "--dtype", "float32") for name in (FIXTURES / "llama", "gemma4-nano"))
    sapiens, unitok = (("--ckpt", name, "--dtype", "float32") for name in ("sapiens2-nano", "unitok-nano"))
    (text := work / "text.txt").write_text("One two three. " * 8)
    training = ("--data", text, "--out", work / "run", "--steps", 1, "--lora-rank", 2, "--mesh", "data=1")
    return {
        "list": command("list"),
        "inspect": command("inspect", *llama),
        "generate": command("generate", *gemma, "--prompt", QUESTION, "--image", DIGIT, "--max-new-tokens", 4),
        "embed": command("embed", *gemma, "--image", DIGIT, "--out", work / "features.npy"),
        "eval": command("eval", *llama, "--task", "perplexity", "--data", text),
        "segment": command("segment", *sapiens, "--image", FIGURE, "--out", work / "mask.png"),
        "encode": command("encode", *unitok, "--image", FIGURE, "--out", work / "codes.npy"),
        "decode": command("decode", *unitok, "--codes", work / "codes.npy", "--out", work / "picture.png"),
        "convert": command("convert", *llama, "--to", "orbax", "--out", work / "native"),
        "quantize": command("quantize", *llama, "--data", text, "--out", work / "int8"),
        "finetune": command("finetune", *llama, *training),
        "export": command("export", "--ckpt", work / "run", "--to", "peft", "--out", work / "adapter"),
    }


def surface():
    """Every public name, argument and flag. An argument may gain a default, but none may lose its own or move."""

    def arguments(function):
        return {
            name: {"place": place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.name}
            | ({} if each.default is each.empty else {"default": repr(each.default)})
            for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
        }

    found = {name: arguments(getattr(jaxmodels, name)) for name in ("load", "finetune", "Reply", "Run")}
    for owner in (jaxmodels.Model, jaxmodels.Chat):
        methods = inspect.getmembers(owner, inspect.isfunction)
        found |= {f"{owner.__name__}.{name}": arguments(each) for name, each in methods if name[0] != "_"}
    (script,) = entry_points(group="console_scripts", name="jaxmodels")
    for name, each in inspect.getmodule(script.load()).cli.commands.items():
        found[f"jaxmodels {name}"] = {
            flag: {"required": option.required, **dict.fromkeys(map(str, getattr(option.type, "choices", ())), True)}
            for option in each.params
            for flag in (*option.opts, *option.secondary_opts)
        }
    return found | {"__all__": dict.fromkeys(jaxmodels.__all__, True)}


def stored_model(folder):
    model = jaxmodels.load(folder, dtype="float32")
    reply = model.generate("Hi", image=FIXTURES / "media/wide.png", max_new_tokens=1, temperature=0)
    weights = {".".join(map(str, path)): each[...] for path, each in nnx.to_flat_state(nnx.state(model.module))}
    finite = (np.nan_to_num(np.asarray(each, float), posinf=0, neginf=0) for each in weights.values())
    return {
        "prompt": reply.prompt_token_ids,
        "token": reply.token_ids,
        "values": sum(each.size for each in weights.values()),
        "sum": sum(float(np.abs(each).sum()) for each in finite),
    }


def finetune_on_misread_rows(work, out):
    """14bf710 takes all three files for the training split, learns the marked turns, and adapts V with K."""
    (work / "data").mkdir(exist_ok=True)
    for split in ("train", "test", "val"):
        turns = [("user", f"{split}?"), ("assistant", "no"), ("user", "Sure?"), ("assistant", split)]
        rows = [
            {"messages": [{"role": role, "content": text * times, "loss": text != "no"} for role, text in turns]}
            for times in (1, 2, 40)
        ]
        (work / f"data/training_data_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "steps": 6,
        "lora_rank": 2,
        "batch_size": 2,
        "learning_rate": 1e-2,
        "dtype": "float32",
        "mesh": "data=1",
    }
    return jaxmodels.finetune(
        "gemma4-nano", data=work / "data", out=out, lora_targets="k_proj", sequence_length=64, **settings
    )


def replies(work, *flags):
    """Starts or goes on with a file of replies."""
    (work / "asked.csv").write_text('prompt\nHi\n"[{""role"": ""user"", ""content"": ""Why?""}]"\nBye\n')
    with contextlib.chdir(work):
        source = ("--ckpt", FIXTURES / "llama", "--dtype", "float32", "--max-new-tokens", 4)
        return command("generate", *source, "--data", "asked.csv", "--out", "replies.jsonl", *flags)


def finetune(kind, work, out):
    """Starts or resumes one of the recorded runs."""
    if kind == "misread":
        return finetune_on_misread_rows(work, out)
    rows, options = {
        "text": ([{"text": f"{'one two three four ' * count}five"} for count in range(1, 9)], {"sequence_length": 32}),
        "chat": (
            [{"prompt": "Odd?", "image": str(file), "answer": "no"} for file in sorted(DIGIT.parent.iterdir())[:5]],
            {"train": "decoder,vision", "lora_targets": "q_einsum"},
        ),
        "masks": (None, {"classes": ",".join("abcdefghijklmnopqrstuvwxyzABC"), "lora_targets": "attn"}),
        "codes": (None, {"train": "decoder", "lora_targets": "attn"}),
    }[kind]
    if rows:
        # Paths are part of the data's fingerprint, so they are the same on every machine.
        shutil.copytree(DIGIT.parent, work / "digits", dirs_exist_ok=True)
        text = "".join(json.dumps(row) + "\n" for row in rows).replace(f"{DATA}/", "")
        (work / f"{kind}.jsonl").write_text(text)
    return jaxmodels.finetune(
        "gemma4-nano" if rows else "sapiens2-nano" if kind == "masks" else "unitok-nano",
        data=work / f"{kind}.jsonl" if rows else DATA / "figures",
        out=out,
        **{"steps": 6, "lora_rank": 2, "batch_size": 2, "learning_rate": 1e-2, "dtype": "float32", "mesh": "data=1"},
        **options,
    )


PROGRAMS = (language_model, own_gradients, picture_models, surface)
STORED_MODELS, RUNS = ("native", "int8"), ("text", "chat", "masks", "codes")
