import random
from decimal import Decimal
from fractions import Fraction

import pytest

from grpo_frontier import rewards
from grpo_frontier.rewards.answers import find_answer
from grpo_frontier.rewards.reading import read_value, reference_number


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("So 1,000 + 234.\n#### 1,234", 1234),
        (r"\boxed{1234}", 1234),
        ("It costs $1,234.00.", 1234),
        ("-7", -7),
        ("I first thought 3.</think>\n<answer>1234</answer>", 1234),
        ("7 + 12 = 19.", 19),
        ("**19**", 19),
        ("10 - 7", None),
        ("10-7", None),
        ("3 - 10 = −7", -7),
        ("答案是-7", -7),
        ("a loss of -$7", -7),
        ("$-7", -7),
        ("COVID-19", None),
        ("1, 2, 3", None),
        ("1,2,345,6", None),
        ("007", 7),
        ("１２", 12),
        ("about .5", Fraction(1, 2)),
        ("Done.5", None),
        ("50%", 50),
        ("1.2e3", 1200),
        ("3/4", Fraction(3, 4)),
        ("2 1/2 cups", Fraction(5, 2)),
        (r"\boxed{-\dfrac{3}{4}}", Fraction(-3, 4)),
        (r"\boxed{2\frac12}", Fraction(5, 2)),
        (r"\boxed{\$1{,}234} in 2 steps", 1234),
        (r"\boxed{72 \text{ m}^2}", 72),
        (r"\boxed{90^\circ}", 90),
        (r"\boxed{90^{\circ}}", 90),
        (r"\boxed{3}, no: \boxed{x = 2 + 2 = 4}", 4),
        ("#### 72 (that is 48 + 24)\nHope that helps with all 3!", 72),
        ("#### 1. Add\n2 + 3 = 5", 5),
        ("#### Step 2\nThat makes 9", 9),
        ("<answer>5</answer> in 2 steps", 5),
        ("no number", None),
        ("", None),
        ("it is 5</think>", None),
        (r"5, so \boxed{}", None),
        ("1/0", None),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{2^{10}}", None),
        (r"\boxed{4\pi}", None),
        pytest.param("9" * 5000, None, id="5000 digits"),
    ],
)
def test_the_final_number_is_the_marked_one_or_else_the_last_one_stated(text, value):
    found = read_value(find_answer(text))
    assert (found and found.value) == value


def test_any_spelling_of_a_number_is_right_and_any_other_number_is_wrong():
    rng = random.Random(0)
    frames = [
        "{noise} The answer is {n}.",
        "{noise}\n#### {n}",
        "{noise} \\boxed{{{n}}}, after 3 tries",
        "{noise}</think>\n<answer> {n} </answer>",
        "<think>\\boxed{{17}} {noise}</think> So: **{n}** apples",
        "{noise} = {n}\n",
    ]

    def spell(value):
        digits = f"{abs(value):,f}".replace(",", rng.choice([",", "", "{,}", "\\,", "\u202f"]))
        digits += rng.choice(["", "00"] if "." in digits else ["", ".0", ".00"])
        return (rng.choice("-−") if value < 0 else "") + rng.choice(["", "$", "\\$", "€"]) + digits

    for _ in range(500):
        unit = Decimal(1).scaleb(-rng.choice([0, 0, 1, 3]))
        value = rng.randint(-(10 ** rng.randint(1, 12)), 10 ** rng.randint(1, 12)) * unit
        noise = f"First {rng.randint(0, 99)} - {rng.random():.2f} of {value} is not it."
        others = [value + unit, value - unit, -value or unit, value * 10 or unit]
        texts = [rng.choice(frames).format(noise=noise, n=spell(n)) for n in [value, *others]]
        answer = rng.choice([str(value), value, f"Since 2 + 2 = 4.\n#### {value:,f}"])
        assert rewards.number(completions=texts, answer=[answer] * 5) == [1, 0, 0, 0, 0], texts


def test_every_text_gets_a_verdict_and_agrees_with_itself():
    rng = random.Random(1)
    pieces = [*"0159.,-/e^{}$ \n²٣", "\\boxed{", "\\frac", "####", "</think>", "<answer>", "\\,"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        own = 1.0 if reference_number(text) else None
        assert rewards.number(completions=[text], answer=[text]) == [own]
        assert rewards.number(completions=[text], answer=["424242"]) == [0.0]


@pytest.mark.parametrize("piece", ["\\boxed{", "1", "1,", ",111", "####\n", " ", "\\frac{1", "<"])
def test_a_long_degenerate_completion_is_simply_wrong(piece):
    assert rewards.number(completions=[piece * 30_000], answer=["7"]) == [0.0]


def test_whole_numbers_are_compared_exactly_and_floats_to_their_precision():
    completions = ["100000000000000000001", "0.3", "0.333"]
    assert rewards.number(completions=completions, answer=[10**20, 0.1 + 0.2, "1/3"]) == [0, 1, 0]


def test_an_answer_without_a_number_gives_no_reward_rather_than_zero():
    assert rewards.number(completions=["5"] * 3, answer=["five", None, []]) == [None] * 3


def test_any_answer_of_a_list_is_right_and_chat_completions_are_read():
    chat = [[{"role": "assistant", "content": text}] for text in ("4", "5", "6")]
    assert rewards.number(completions=chat, answer=[[4, "5"]] * 3, prompts=["?"] * 3) == [1, 1, 0]


@pytest.mark.parametrize("text", ["(1, 2)", "3:4", "x + 1", "(7)", "7-", "2024-01-05", "[0,1]"])
def test_an_expression_is_not_taken_for_one_number(text):
    assert not reference_number(text)
    assert rewards.number(completions=[text], answer=[text]) == [None]


@pytest.mark.parametrize("text", ["-7", "$5", "x = 3", "5 m^2", "3/4", "2 and 3 make 5", "12%"])
def test_a_number_with_a_unit_or_in_a_sentence_is_one_number(text):
    assert reference_number(text)
