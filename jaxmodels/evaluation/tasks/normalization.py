"""How exact match reads an answer: case, spacing, markup and prose punctuation go, and every other sign stays."""

import string
import unicodedata
from collections.abc import Callable, Sequence

import regex

from jaxmodels.evaluation.tasks.json_values import fields_of, is_object_or_array

_LOOKALIKES = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{HYPHEN}\N{FIGURE DASH}\N{EN DASH}", "-"),
        **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}\N{PRIME}", "'"),
        **dict.fromkeys("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '"'),
        "\N{FRACTION SLASH}": "/",
    }
)

# NFKC would run these into the digits before them.
_RAISED_AND_LOWERED = (
    (r"[⁰¹²³⁴-⁹⁺⁻⁽⁾ⁿⁱ]+", r"^\g<0> "),
    (r"(?<=\d)[₀-₉]+", r"_\g<0> "),
    (r"[¼-¾⅐-⅞]", r" \g<0> "),
)

_MATHS_WORDS = (
    "(?:arc|a)?(?:sin|cos|tan|cot)h?|sec|csc|log|ln|lg|exp|sqrt|abs|lim|det|inf|infty|infinity"
    "|pi|tau|phi|psi|alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|omega|epsilon"
    "|[xyz]{2,3}|d[xyzt]|ab|ac|bc|abc"
)
_MATHS = rf"(?<!\p{{L}})(?:{_MATHS_WORDS})[xyz]?(?!\p{{L}})"
_TERM = rf"(?:{_MATHS}|\d|(?<!\p{{L}})[a-z](?!\p{{L}}))"
_MINUS = rf"(?<={_TERM})(?:-| - )(?={_TERM})"
_NEGATION = rf"- +{_MATHS}(?! +(?!{_MATHS})\p{{L}}{{2}})"
_DASH = r"(?<=\w\p{L}|\p{L}\p{M})-(?=\w)|(?<=\w)-(?=\p{L}{2})|(?<=\p{L}{2}) -+ (?=\p{L}{2})"

# Each pair of marks spans a limited length, so that marks which are never closed take linear time.
_MARKUP = (
    (r"`", " "),
    (r"(?<![\w*)])(\*{1,3})(?![\s*])(.{1,300}?)(?<![\s*])\1(?![\w*(])", r"\2"),  # Emphasis.
    (r"(?<!\w)_(?![\s_])([^_]+)_(?!\w)", r"\1"),
    (rf"(?m)^[ \t]*(?!{_NEGATION})(?:[-*]|#+) +(?=\p{{L}}{{2}})", ""),  # A bullet or a heading.
    (r"""(?<![\w)'"])(['"])(.{1,300}?)\1(?![\w'"])""", r"\2"),  # Quotes in pairs, which are then no primes.
    (rf"(?!{_MINUS})(?:{_DASH})", " "),  # Hyphens and dashes.
    (r"(?<![\w)\]])(?:\((-?[\w .']+)\)|\[(-?[\w .']+)\])(?=[.,:;?]*(?:\s+[\w(]|\s*$)|!$)", r" \1\2 "),  # An aside.
    (r"^\s*(\w)\)", r"\1 "),  # The label of a choice.
)

_NUMBERS = (
    (r"(?<![\d.]|\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda number: number[0].replace(",", "")),
    (r"(?<![\w.])\.(?=\d)", "0."),
)

_OPERAND = r"(?:\d|\)|(?<![\p{L}\p{M}'])[a-z\p{Greek}])"
_TOKEN = regex.compile(
    rf"""
      \d+(?:\.\d+)*
    | [\p{{L}}\p{{M}}]+(?:'\p{{L}}+)*
    | (?<={_OPERAND}['!]{{0,8}})['"!]                # A prime, feet, inches or a factorial.
    | (?<![\w!])!(?=[\w(]) | !(?==)                 # Negation.
    | (?<={_OPERAND}\s?):(?=\s?\d|[a-z]\b) | ::     # A ratio, a time or a scope.
    | (?<![\w.])\.(?=\p{{L}})                       # As in .NET.
    | [-\#%&*/@\\_()\[\]{{}}‰‱٪§·‖⌈⌉⌊⌋⟨⟩]           # Unicode counts these as punctuation too.
    | [^\s\p{{P}}\p{{Cf}}]
    """,
    regex.VERBOSE,
)


def answer_tokens(text: str) -> list[str]:
    """Splits an answer into lower-case words, numbers and signs."""
    for pattern, replacement in _RAISED_AND_LOWERED:
        text = regex.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text.replace("\N{DOUBLE PRIME}", '"')).casefold().translate(_LOOKALIKES)
    for pattern, change in (*_MARKUP, *_NUMBERS):
        text = regex.sub(pattern, change, text)
    return _TOKEN.findall(text)


def is_exact_match(reply: str, answers: Sequence[str], tokenize: Callable[[str], list[str]] = answer_tokens) -> bool:
    """An answer that is a JSON object or array is compared by its values, since there every quote and comma counts."""
    for answer in answers:
        if is_object_or_array(answer):
            # An array such as [0, 1] is also an answer in prose, which may be emphasised or end a sentence.
            spellings = (reply, reply.strip(f"*_`.{string.whitespace}"))
            if fields_of(answer) in map(fields_of, spellings):
                return True
        elif tokenize(reply) == tokenize(answer):
            return True
    return False
