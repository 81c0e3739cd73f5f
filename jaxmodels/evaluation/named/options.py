"""Finds the option that a reply chooses, as a person would read it."""

import re
import string
from collections.abc import Sequence

_MARKUP = re.compile(r"\\(?:boxed|text|textbf|mathrm|mathbf)\{([^{}]*)\}|\*+|__|`|\$|\\[()\[\]]|</?answer>")
_DENIAL = r"(?i:\bnot|n't|\bneither|\bnor|\brather than|\binstead of|\brules? out|\beliminates?)"
_FAULT = r"(?i:is wrong|is incorrect|is false|is not|isn't|cannot|can't|does not|doesn't)"
_CONCLUSION = r"(?i:answer|(?:correct|right|best) (?:option|choice))(?i:\W{0,6}(?:is|would be|must be|should be))?"
# "A" and "I" also start sentences.
_NO_WORD = r"(?!(?<=[AI]) (?!is\b|was\b|and\b|or\b|because\b|since\b|seems\b|fits\b|matches\b)[a-z])"


def without_markup(reply: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or "", reply).strip()


def named_option(reply: str, options: Sequence[str]) -> str | None:
    """Returns the letter that the reply concludes with, starts with or names last, or that of the option it quotes."""
    letters = string.ascii_uppercase[: len(options)]
    text = without_markup(reply)
    alone = text.strip("()[].: ").upper()
    if alone in list(letters):
        return alone
    letter = rf"(?<![\w'-])([{letters}])(?![\w'])"
    mention = rf"(?i:option |choice )?[(\[]?{letter}[)\]]?"
    text = re.sub(rf"{_DENIAL} (?:be )?{mention}(?:,? or {mention})*|{mention} {_FAULT}", " ", text)
    forms = (
        rf"{_CONCLUSION}[\s:=-]{{0,8}}(?i:option |choice )?[(\[]?{letter}{_NO_WORD}",
        rf"\A[(\[]?{letter}(?:[)\].:,]|\s*[-\n\N{{EN DASH}}])(?!.*\n\s*[(\[]?[{letters}][)\].:])",
        rf"[(\[]{letter}[)\]]",
    )
    for form in forms:
        if mentioned := re.findall(form, text):
            return mentioned[-1]
    quoted = [letter for letter, option in zip(letters, options, strict=True) if _quotes(text, option)]
    mentioned = re.findall(letter + _NO_WORD, text)
    # An option's own text may hold a letter, as "Vitamin A" does.
    if len(quoted) == 1:
        quoted_option = options[letters.index(quoted[0])]
        if all(mentioned_letter in quoted_option for mentioned_letter in mentioned):
            return quoted[0]
    return mentioned[-1] if mentioned else None


def _quotes(text: str, option: str) -> bool:
    words = re.escape(without_markup(option).rstrip("."))
    return bool(words and re.search(rf"(?<![\w.])(?<!not ){words}(?!\w|\.\d)", text, re.IGNORECASE))
