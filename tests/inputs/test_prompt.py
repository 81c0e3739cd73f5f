import json
from types import SimpleNamespace

import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.inputs.text.tokenizer import Tokenizer
from tests.support import FIXTURES, MULTIMODAL, SQUARE, edit_json, tiny


@pytest.mark.parametrize("family", MULTIMODAL)
def test_exactly_one_bos(family):
    model = tiny(family)
    chat = model._runner.prompt("Hi").token_ids
    rendered = "".join(map(model.tokenizer.token, chat)).replace("Ċ", "\n")
    assert model._runner.prompt(rendered, raw=True).token_ids == chat
    for prompt in ("Hi", "<bos>Hi", [user_turn("<bos>Hi", image=[SQUARE])]):
        for ids in (chat, model._runner.prompt(prompt, raw=True).token_ids):
            assert ids[0] == 2
            assert ids.count(2) == 1


def test_a_family_without_bos_gets_none():
    assert 1 not in tiny("llama")._runner.prompt("Hi", raw=True).token_ids
    with pytest.raises(InputError, match="empty"):
        tiny("llama").generate("", raw=True)


def test_raw_text_can_place_its_image():
    prompt = tiny("gemma3n")._runner.prompt([user_turn("a<image_soft_token>b", image=[SQUARE])], raw=True)
    assert tiny("gemma3n").tokenizer.decode(prompt.token_ids) == "a\n\n\n\nb"
    assert len(prompt.placeholders) == 4


def test_a_stray_media_token_is_text_in_a_chat_and_refused_in_a_raw_prompt():
    runner, turn = tiny("gemma3n")._runner, user_turn("<image_soft_token>", image=[SQUARE])
    assert "<image_soft_token>" in runner.tokenizer.decode(runner.prompt([turn]).token_ids)
    with pytest.raises(InputError, match="2 times for 1 image"):
        tiny("gemma3n").generate("<image_soft_token>" * 2, image=SQUARE, raw=True)


@pytest.mark.parametrize(
    "messages", [[], ["Hi"], [{"role": "user"}], [{"role": "user", "content": [{"type": "smell"}]}], [user_turn(None)]]
)
def test_malformed_messages_are_refused(messages):
    with pytest.raises(InputError):
        tiny("llama").generate(messages)


def test_a_base_model_is_pointed_to_raw(copy_of):
    (folder := copy_of("gemma3n")).joinpath("chat_template.jinja").unlink()
    with pytest.raises(InputError, match="--raw"):
        jaxmodels.load(folder).generate("Hi")


def test_the_older_template_file_is_read(copy_of):
    jinja = copy_of("gemma3n") / "chat_template.jinja"
    jinja.with_suffix(".json").write_text(json.dumps({"chat_template": (text := jinja.read_text())}))
    jinja.unlink()
    assert Tokenizer(jinja.with_name("tokenizer.json")).template.text == text


def test_a_tokenizers_own_truncation_is_ignored(copy_of):
    truncation = {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(file := copy_of("llama") / "tokenizer.json", lambda values: values.update(truncation=truncation))
    assert Tokenizer(file).encode("a b c d e f") == Tokenizer(FIXTURES / "llama/tokenizer.json").encode("a b c d e f")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No system') }}", "No system"),
        ("{% if", ""),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_ours(text, cause):
    with pytest.raises(InputError, match=f"somewhere failed.*{cause}"):
        ChatTemplate(text, "somewhere").render([])


@pytest.mark.parametrize("text", ["", " \n", "{{ bos_token }}", "{# messages #}{{ bos_token }}"])
def test_a_template_that_drops_the_question_is_refused(copy_of, text):
    (folder := copy_of("gemma4")).joinpath("chat_template.jinja").write_text(text)
    with pytest.raises(InputError, match=r"chat_template\.jinja (is empty|leaves out the messages).*--raw"):
        jaxmodels.load(folder, parts=["decoder"]).generate("Hi")


def test_a_template_reads_a_client_librarys_objects_as_it_does_dictionaries():
    template = ChatTemplate("{{ messages[0].tool_calls[0].function.name }}", "here")
    call = SimpleNamespace(function=SimpleNamespace(name="look_up"))
    assert template.render([{"tool_calls": [call]}]) == "look_up"
