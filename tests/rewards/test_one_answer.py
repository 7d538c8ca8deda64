"""A reward pays for one right answer, and only for that."""

import signal
import struct
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_frontier import rewards
from grpo_frontier.rewards.time_limit import within
from tests.rewards.cases import boxed, tagged, wrongly_scored


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


NINE = r"""9 ;; x=9 ;; x_1 = 9 ;; 4+5=9 ;; 9 \text{ cm} ;; 9\,\mathrm{m/s} ;; 9 m^2 ;; \$9.00 ;;
    9^\circ ;; 9\% ;; \mathbf{9} ;; +9 ;; \frac{18}{2} ;; 18 / 2 ;; 0.9 \times 10^{1} ;;
    x \approx 9 ;; 9 km/h ;; (9) ;; 3^2 = 9 ;; \sqrt{81} = 9 ;; 9 \text{ g CO}_2 ;; 9. ;;
    \text{9 apples} ;; 9^\text{th} ;; 9 \frac{\text{m}}{\text{s}}"""
NINE_IN_WORDS = r"""The answer is 9. ;; **9** ;; It is 9! ;; 9 apples ;; The sum of 4 and 5 is 9 ;;
    After 3 days she earns $9 ;; $9/hour ;; It is $9$. ;; 9 (that is 4 + 5) ;; 9 or 9.0 ;;
    3x = 27, so x = 9 ;; She is a 9-year-old ;; The number of red or blue balls is 9 ;; $9 a day"""
NOT_NINE = r"""2+9 ;; 9+2 ;; 4+5 ;; 9+9 ;; 2 \times 9 ;; 9 \cdot 9 ;; 12 - 9 ;; - 9 ;; x<9 ;; 9<x ;;
    x \le 9 ;; x\geq9 ;; x >= 9 ;; x != 9 ;; x \neq 9 ;; x ≤ 9 ;; \pm 9 ;; 9! ;; 9x ;; x+9 ;; 2^9 ;;
    \sqrt{9} ;; \frac{9}{x} ;; \frac{x}{9} ;; \log 9 ;; \sin(9) ;; 7, 8, 9 ;; 9, 8 ;; (1, 9) ;;
    2:9 ;; 8 \text{ or } 9 ;; x=8, x=9 ;; 9 \text{ or more} ;; \text{not } 9 ;; 9.0000001 ;;
    1e9 ;; 8-9"""
NOT_NINE_IN_WORDS = """7 or 8 or 9 ;; 9 or 8 ;; 7 8 9 ;; between 8 and 9 ;; 8 to 9 ;; at least 9 ;;
    less than 9 ;; It is not 9 ;; maybe 8, maybe 9 ;; 8 apples, 9 apples ;; x = 8 or x = 9 ;;
    It could be 8. It could be 9. ;; 2 plus 9 ;; eight or 9 ;; Either $8$ or maybe $9$"""


@pytest.mark.parametrize("reward", [rewards.number, rewards.math])
def test_a_marked_answer_must_commit_to_one_number(reward):
    right = [
        *boxed(NINE),
        *tagged(NINE_IN_WORDS),
        "#### 4 + 5 = 9",
        "#### 9 (4 + 5)",
        "#### 9 apples in 3 boxes",
        r"It is $\boxed 9$, as $1/3$ is smaller.",
        r"\boxed{9} or \boxed{9}",
        r"\boxed{8}. No, that is wrong: \boxed{9}",
        r"\boxed{\boxed{9}}",
        r"<think>\boxed{8}</think>So it is 9",
    ]
    wrong = [
        *boxed(NOT_NINE),
        *tagged(NOT_NINE_IN_WORDS),
        "#### 9 or 8",
        "#### 9, 8, 7",
        "#### 9 + 2",
        "#### 8\n#### 9",
        r"$\boxed{8}$ or $\boxed{9}$",
        r"\boxed{7}, \boxed{8}, \boxed{9}",
        "<answer>8</answer>\n<answer>9</answer>",
        r"\boxed{9",
        r"<think>it may be \boxed{9}, though",
        "<think>a</think>9<think>or else 9",
    ]
    assert wrongly_scored(reward, "9", right, wrong) == []


@pytest.mark.parametrize("reward", [rewards.number, rewards.math])
def test_a_worked_solution_in_tags_is_no_list_of_guesses(reward):
    right = """4 + 5 = 9. Lee earned $9 mowing lawns. ;; The 3 friends pay $9 ;; Answer - 9 ;;
        So 20 - 11 = 9 pupils like chess or draughts. ;; With $18 he could buy 9 pens ;; __9__ ;;
        It is 8.7, which rounds up to 9 ;; The total for 3 days: $9 ;; He needs at least 9 boxes ;;
        4x=36 x=9 ;; 3 * 3 = 9 rings, or 9 years"""
    wrong = r"""It is 8. It is 9. ;; Answer: 8 Answer: 9 ;; 8 or 9, 9 ;; 8 red pens or 9 red pens ;;
        It must be at least 9 ;; It is 8, or it is 9 ;; 7, 8 and 9 ;; \lt 9 ;; 8 pens and 9 pens"""
    assert wrongly_scored(reward, "9", tagged(right), tagged(wrong)) == []


def test_typesetting_and_a_rounded_value_do_not_hide_the_answer():
    assert not wrongly_scored(rewards.number, "9", boxed(r"\large 9 ;; \color{red}{9} ;; 9 x-rays"))
    assert not wrongly_scored(rewards.math, "1/3", boxed(r"\frac{1}{3} \approx 0.333"))
    assert not wrongly_scored(rewards.math, "9", wrong=boxed(r"9 \approx 10"))


@pytest.mark.parametrize("reward", [rewards.number, rewards.math, rewards.exact])
def test_a_rounded_value_beside_the_mark_is_no_second_guess(reward):
    assert not wrongly_scored(reward, "1/3", [r"\boxed{1/3} or 0.33", r"\boxed{1/3}, or 33%"])


def test_a_second_letter_beside_the_mark_earns_nothing():
    wrong = [r"\boxed{C} or D", r"(B) or $\boxed{\text{C}}$"]
    assert not wrongly_scored(rewards.choice, "C", [r"\boxed{C}, as I said"], wrong)


@pytest.mark.parametrize("reward", [rewards.number, rewards.math, rewards.exact])
@pytest.mark.parametrize(
    "prompt", ["Add them. <think>\n", [{"role": "assistant", "content": "<think>\nWell,"}]]
)
def test_a_thought_that_the_prompt_opened_must_end_too(reward, prompt):
    assert not wrongly_scored(reward, "9", ["a</think>9"], [r"\boxed{9}"], prompts=prompt)


@pytest.mark.parametrize("reward", [rewards.number, rewards.math])
def test_a_power_of_ten_is_read_in_a_sentence(reward):
    right = ["That is 6.02 x 10^23 atoms.", r"That is $6.02 \times 10^{23}$ atoms."]
    assert not wrongly_scored(
        reward, "6.02e23", right, [text.replace("23", "22") for text in right]
    )


def test_a_percentage_is_its_number_and_to_math_its_fraction_too():
    forty = [*boxed(r"40 ;; 40\% ;; 40.0 \text{ percent}"), "It is 40%.", "It is 40."]
    assert not wrongly_scored(rewards.number, "40%", forty, boxed("0.4"))
    assert not wrongly_scored(rewards.math, "40", forty, boxed(r"0.4 ;; 0.4\%"))
    more = boxed(r"0.4 ;; \frac25")
    assert not wrongly_scored(rewards.math, r"40\%", forty + more, boxed(r"0.4\% ;; 4000 ;; 4"))
    assert not wrongly_scored(rewards.math, "0.125", [*boxed(r"12.5\%"), "It is 12.5%"], ["12.5"])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (0.00003, r"0.00003 ;; 3 \times 10^{-5} ;; \frac{3}{10^5}", "0.000031 ;; 0 ;; 3e-6"),
        ("2.5e3", r"2500 ;; 50^2", r"2.5 ;; 3 ;; 7.5e"),
        ("2e-1", "-1 + 2e ;; 0.2", "2e + 1"),
        ("(1e-7, 2)", "(0.0000001, 2)", "(0.0000002, 2) ;; (0, 2)"),
        (r"\frac{1}{3^{60}}", "3^{-60}", r"\frac{1}{3^{61}} ;; 0 ;; 0.0"),
        (r"\frac{1}{2^{2009}}", "2^{-2009}", "2^{-2010}"),
        (r"1 + \frac{x}{3^{60}}", r"3^{-60} x + 1", r"1 + \frac{x}{3^{61}}"),
        (r"\frac13", r"0.333333 ;; \frac26", "0.33 ;; 0.333334"),
        (r"\pi", "3.141593", "3.14"),
        (r"\sqrt{2} + \sqrt{3}", r"\sqrt{5 + 2\sqrt{6}}", r"\sqrt{5}"),
        ("1", r"\sin^2 x + \cos^2 x ;; \int_0^1 2x dx", r"\sin x"),
        ("1024", r"2^{10}", r"1000 + 24 ;; 32 \times 32"),
        ("3", "3 m", "3R ;; 3R^2 ;; 3 f(x)"),
        (r"3 \times 10^8 m/s", "300000000", "3"),
        ("x = 3", "3 ;; x = 3.0", "y = 3 ;; x > 3"),
        ("x < 9", "9 > x", r"9 ;; x \le 9"),
        ("1, 2", r"2, 1 ;; 1} and \boxed{2", "2 ;; 1, 2, 3"),
        ("east", r"East ;; \text{east}", r"seat ;; \text{teas} ;; east or west ;; s e a t"),
        ("no", "No", "on"),
        ("52_8", "52_{8}", "52_9"),
        ("east, west", "west, east", "seat, stew"),
        ("xy", r"yx ;; y \cdot x", "x"),
        ("2^{2^{100}}", "2^{2^{100}}", "2^{2^{101}}"),
    ],
)
def test_math_tells_equal_values_from_close_or_rearranged_ones(answer, right, wrong):
    assert wrongly_scored(rewards.math, answer, boxed(right), boxed(wrong)) == []


@pytest.mark.parametrize("reward", [rewards.number, rewards.math, rewards.exact])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (float32(0.1), "0.1", "0.11"),
        (str(float32(0.1)), "0.1", "0.1000001"),
        (float32(1234.56), "1234.56", "1234.57"),
        (round(float32(0.1), 10), "0.1", "0.1000001"),  # as pandas writes it to JSON
        (0.3333333333, "0.3333333333", "0.333333 ;; 0.33333334"),
        (float32(7.2e11), "720000000000", "720000000001"),
        (2.0**40, "1099511627776", "1099511600000"),
        (1e23, "1" + "0" * 23, "9" * 23),
        (3e-05, "0.00003", "0.00004"),
        ("['6', '7']", "7", "67"),
        ("['6' '7']", "7", "67"),
        ('["6"]', "6", "7"),
        ("[6]", "6", "7"),
        ("[007]", "007", "8"),
    ],
)
def test_floats_and_lists_mean_what_their_writer_meant(reward, answer, right, wrong):
    assert not wrongly_scored(reward, answer, boxed(right), boxed(wrong))


def test_exact_compares_text_and_an_interval_is_no_list():
    right = ["Lyon", r"\boxed{\text{Lyon}}", "L'Isle"]
    assert not wrongly_scored(rewards.exact, """['Lyon', "L'Isle"]""", right, ["Lyon, L'Isle"])
    assert not wrongly_scored(rewards.exact, "5.0", ["5.0"], ["5"])
    for reward in (rewards.exact, rewards.math):
        assert not wrongly_scored(reward, "[0, 1]", ["[0, 1]"], ["0", "1"])


def notations(value):
    sign, digits, _ = value.as_tuple()
    minus, power = "-" if sign else "", value.adjusted()
    mantissa = Decimal((sign, digits, 1 - len(digits)))
    top, bottom = abs(value).as_integer_ratio()
    raised = str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return [
        f"{value:f}",
        f"{value:,f}",
        f"{value:,f}".replace(",", "{,}").replace("-", "−"),
        rf"{minus}\${abs(value):f}",
        f"{mantissa}e{power}",
        f"{mantissa}E{power:+03}",
        rf"{mantissa} \times 10^{{{power}}}",
        rf"{mantissa}\cdot10^{{{power}}}",
        f"{mantissa} x 10^{power}",
        f"{mantissa}*10**{power}",
        f"{mantissa} × 10{raised}",
        f"{minus}{top}/{bottom}",
        rf"{minus}\frac{{{top}}}{{{bottom}}}",
    ]


DIGITS = st.integers(-(10**13), 10**13).filter(bool)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(DIGITS, st.integers(-30, 30), DIGITS, st.data())
def test_a_number_in_any_notation_matches_itself_and_no_other(digits, exponent, other, data):
    value = Decimal(digits).scaleb(exponent)
    others = {Decimal(n).scaleb(exponent) for n in (digits + 1, -digits, digits * 10, other)}
    frame = data.draw(st.sampled_from([r"\boxed{%s}", "<answer>%s</answer>", "So.\n#### %s"]))
    answer = data.draw(st.sampled_from([*notations(value), float(value)]))
    right = [frame % text for text in notations(value)]
    wrong = [frame % data.draw(st.sampled_from(notations(n))) for n in sorted(others - {value})]
    for reward in (rewards.number, rewards.math):
        assert wrongly_scored(reward, answer, right, wrong) == []


HOSTILE = [
    *boxed(r"1e999999999 ;; 10^{999999999} ;; 9^{9^{9^{9}}} ;; 99999999! ;; (x+1)^{99999}"),
    *boxed(r"\binom{10^{9}}{10^{8}} ;; e^{e^{e^{99}}} ;; (9^{9999})^{9999}"),
    *boxed(r"\binom{99999999}{9999999} ;; \gcd(9^{9^{9}}, 2) ;; \sum_{k=1}^{10^{9}} \sqrt{k}"),
    *boxed("{" * 5000 + "1" + "}" * 5000 + ";;" + "(" * 60 + "1" + ")" * 60 + ";;" + "1+" * 400),
    *(
        frame % (piece * 3000)
        for piece in ("1e9999 ", "\\boxed{", "\\boxed{1}", "<answer>", " ", "(A", "\\text{", "$1")
        for frame in ("%s", "<answer>1 %s.</answer>")
    ),
]


@pytest.mark.parametrize("answer", ["7", r"\sqrt{7}"])
def test_hostile_completions_are_wrong_without_reaching_the_time_limit(answer, monkeypatch):
    from grpo_frontier.rewards import equivalence

    def must_finish(seconds, work):
        (result,) = within(seconds, lambda: [work()])
        return result

    monkeypatch.setattr(equivalence, "within", must_finish)
    assert not wrongly_scored(rewards.math, answer, wrong=HOSTILE)


def test_hostile_completions_are_wrong_to_the_other_rewards():
    for reward, answer in ((rewards.number, "7"), (rewards.exact, "7"), (rewards.choice, "B")):
        assert not wrongly_scored(reward, answer, wrong=HOSTILE)


@pytest.fixture
def alarm():
    def ring(*_):
        raise TimeoutError

    handler, timer = signal.signal(signal.SIGALRM, ring), signal.getitimer(signal.ITIMER_REAL)
    yield ring
    signal.setitimer(signal.ITIMER_REAL, *timer)
    signal.signal(signal.SIGALRM, handler)


def test_math_leaves_the_callers_alarm_set(alarm):
    signal.alarm(1000)
    assert rewards.math([r"\boxed{\sqrt{20}}"], [r"2\sqrt{5}"]) == [1]
    assert signal.alarm(0) > 0
    assert signal.getsignal(signal.SIGALRM) is alarm


def test_the_time_limit_and_the_callers_alarm_both_get_past_code_that_catches_everything(alarm):
    def stubborn():
        while True:
            try:
                sum(range(10**5))
            except Exception:
                continue

    assert within(0.02, stubborn) is None
    with pytest.raises(TimeoutError):
        within(60, lambda: (signal.setitimer(signal.ITIMER_REAL, 0.02), stubborn()))


def test_choice_pays_for_one_letter():
    right = """C ;; c ;; (C) ;; C. ;; C) otter ;; C. otter ;; **C** ;; Answer: C ;; answer: (c) ;;
        **Answer:** C ;; The answer is C because A is a fish. ;; The correct option is (C) otter. ;;
        (A) is a fish and (B) a bird. Answer: C ;; A mammal has fur, so (C). ;; Option C ;;
        Answer: B. Wait, herons are birds. Answer: C ;; \\boxed{\\text{C}} ;; <answer>C</answer> ;;
        Answer: I think it is C ;; {"answer": "C"} ;; 答案是C ;; <think>A?</think>C is correct ;;
        Answer: C. A trout is a fish. ;; Answer:\nC ;; #### C ;; It is (C), not (B)."""
    wrong = """B ;; Answer: A ;; Answer: B or C ;; Answer: C or D ;; Answer: C, D ;; Answer: C/D ;;
        Answer: C and D ;; (A) (B) (C) ;; A\nB\nC ;; Answer: B\nAnswer: C ;; ABC ;; Cats ;; otter ;;
        Answer: (C) otter or (D) newt ;; \\boxed{B} \\boxed{C} ;; \\boxed{C, D} ;; It is not (C) ;;
        <think>Answer: C ;; Answer: Cats ;; Vitamin C helps ;; (C) is wrong ;; Answer: C D ;;
        Answer: C. Or maybe D. ;; Answer: C) otter\nD) newt ;; The answer is not C"""
    right, wrong = ([one.strip() for one in text.split(";;")] for text in (right, wrong))
    assert wrongly_scored(rewards.choice, "C", right, wrong) == []
    assert not wrongly_scored(rewards.choice, "A", ["A"], ["The answer is a mammal", "A cat"])


@pytest.mark.parametrize(
    ("answer", "choices"),
    [
        ("(c)", None),
        (2, ["oak", "elm", "ash"]),
        ("2", "['oak' 'elm' 'ash']"),
        ("Ash", ["oak", "elm", "ash"]),
        (2, ["2", "3", "4"]),
        (30, [10, 20, 30]),
        ("3", {"text": ["oak", "elm", "ash"], "label": ["1", "2", "3"]}),
        ("ash", {"A": "oak", "B": "elm", "C": "ash"}),
    ],
)
def test_the_right_choice_is_a_letter_an_index_or_a_text(answer, choices):
    assert not wrongly_scored(rewards.choice, answer, ["(C)"], ["(A)", "(B)"], choices=choices)
