import pytest

from jaxmodels.evaluation.tasks.normalization import answer_tokens

DIFFERENT = [
    *[("-x", "x"), ("-.5", ".5"), ("\u22125", "5"), ("- 5", "5"), ("-(a+b)", "(a+b)"), ("is -5", "is 5"), ("O-", "O")],
    *[("2*3", "2/3"), ("2*3", "2 3"), ("2*3*4", "234"), ("2**3", "2*3"), ("a-b", "a b"), ("x - 1", "x 1")],
    *[("2·3", "2 3"), ("a&b", "a|b"), ("a/b", "a\\b"), ("x != 1", "x = 1"), ("!x", "x"), ("5!", "5"), ("n!", "n")],
    *[("C#", "C"), ("C++", "C"), ("A*", "A"), (".NET", "net"), ("@home", "home"), ("__init__", "init")],
    *[("--all", "all"), ("a::b", "a b"), ("50%", "50"), ("5‰", "5%"), ("$5", "5"), ("5°", "5")],
    *[("2²", "22"), ("2²3", "2^23"), ("10⁻³", "10-3"), ("xⁿ", "xn"), ("10₂", "102"), ("1½", "11/2")],
    *[("3:4", "3/4"), ("3:4", "3 4"), ("a:b", "a b"), ("5'", '5"'), ("5\u2032", "5"), ("f'(x)", "f(x)"), ("y''", "y'")],
    *[("(1+2)*3", "1+2*3"), ("(a-b)*c", "a-b*c"), ("(-2)^2", "-2^2"), ("(2 x) ^ 2", "2 x^2"), ("⌊x⌋", "⌈x⌉")],
    *[("[0, 1)", "(0, 1]"), ("{1, 2}", "[1, 2]"), ("[]", "{}"), ("2(3)", "2 3")],
    *[("1.5", "15"), ("1,5", "15"), ("1,000", "1.000"), ("1, 000", "1000"), ("0,125", "125"), ("1,2,345", "1,2345")],
    *[("2-pi", "2 pi"), ("- sin x", "sin x"), ("pi-2", "pi 2"), ("1-cos x", "1 cos x"), ("xy - yz", "xy yz")],
    ("कि", "की"),
]
EQUAL = [
    *[("Paris.", "paris"), ("Paris!", "paris"), ("¿París?", "parís"), ("巴黎。", "巴黎"), ("Paris...", "Paris")],
    *[("**Paris**", "paris"), ("*Paris*.", "paris"), ("_Paris_", "paris"), ("`ls`", "ls"), ("- Paris", "paris")],
    *[('"Paris"', "paris"), ("“5”", "5"), ("'B'", "b"), ("«Paris»", "paris"), ("**-5**", "-5"), ("**C#**.", "c#")],
    *[
        ("(B)", "B"),
        ("B)", "B."),
        ("[B].", "B"),
        ("Paris (France)", "Paris, France"),
        ("Paris - France", "Paris France"),
    ],
    *[("well-known", "well known"), ("X-ray", "x ray"), ("COVID-19", "covid 19"), ("Don\u2019t", "don't")],
    *[("5-star", "5 star"), ("- single", "single"), ("pi-2", "pi - 2"), ("pin-up", "pin up")],
    *[("beta-carotene", "beta carotene"), ("- beta blockers", "beta blockers")],
    *[("Answer: 5", "answer 5"), ("the dogs'", "the dogs"), ("No.5", "no 5"), ("U.S.", "U. S")],
    *[("1,000", "1000"), ("-$1,234,567.50", "-$1234567.50"), ("1,000, 2,000", "1000 2000"), ("1,2,3", "1, 2, 3")],
    *[("-.5", "-0.5"), ("\u22125", "-5"), ("5.", "5"), ("2 * 3", "2*3"), ("x - 1", "x-1"), ("50 %", "50%")],
    *[("2²", "2^2"), ("10⁻³", "10^-3"), ("H₂O", "H2O"), ("1½", "1 1/2"), ("\uff11\uff12", "12"), ("5\u2033", '5"')],
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_a_sign_that_changes_an_answer_is_kept(first, second):
    assert answer_tokens(first) != answer_tokens(second)


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_how_an_answer_is_written_does_not_matter(first, second):
    assert answer_tokens(first) == answer_tokens(second) != []


@pytest.mark.parametrize("mark", ["*", "'"])
def test_a_mark_that_opens_is_not_matched_with_the_far_end_of_the_text(mark):
    """That search would be repeated for every such mark, in quadratic time."""
    assert mark in answer_tokens(f"{mark}{'a ' * 1000}1{mark}")
