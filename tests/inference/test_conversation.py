import pytest

from jaxmodels import InputError
from tests.inference.structured.tides import Tide, calling_llama
from tests.support import tiny

QUESTION = {"role": "user", "content": "When?"}


def prompt_text(model, messages, **request):
    return model.tokenizer.spell(model._runner.prompt(messages, False, request).token_ids)


def test_system_messages_are_joined_only_for_a_template_that_takes_one():
    first, second, late = ({"role": "system", "content": text} for text in ("One.", "Two.", "Three."))
    messages = [first, second, QUESTION, late]
    joined = [{"role": "system", "content": "One.\n\nTwo.\n\nThree."}, QUESTION]
    assert prompt_text(calling_llama(), messages) == prompt_text(calling_llama(), joined)
    assert prompt_text(calling_llama(), [QUESTION, late]) == prompt_text(calling_llama(), [late, QUESTION])
    assert "When?<|im_end|>\n<|im_start|>system\nThree." in prompt_text(tiny("llama"), messages)


def test_a_final_message_is_continued():
    model = calling_llama()
    messages = [QUESTION, {"role": "assistant", "content": "When? At "}]
    text = prompt_text(model, messages, continue_final_message=True)
    assert text == prompt_text(model, [QUESTION]) + "When? At "
    chat = model.chat()
    reply = chat.send(messages, continue_final_message=True, max_new_tokens=4)
    assert chat.messages == [QUESTION, {"role": "assistant", "content": f"When? At {reply.text}"}]
    with pytest.raises(InputError, match="from a reply's start"):
        model.generate(messages, continue_final_message=True, schema=Tide)
