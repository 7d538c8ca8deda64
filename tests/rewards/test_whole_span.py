"""A reward pays only where the answer's whole span reads as the reference's value."""

import re
from pathlib import Path

import pytest

from grpo_frontier import rewards
from grpo_frontier.rewards.answers import closed_part
from tests.rewards.cases import boxed, each, tagged, wrongly_scored

NUMERIC = [rewards.number, rewards.math]

STATES_NINE = r"""9 ;; 9. ;; **9** ;; She has 9 apples left. ;; The sum of 5 and 4 is 9. ;;
    It's 9. ;;
    5 + 4 = 9 ;; 5+4=9. ;; 5 plus 4 equals 9. ;; 3 x 3 = 9 ;; 3*3 = 9 ;; 18 ÷ 2 = 9 ;; #### 9 ;;
    **Answer: $9** ;; **Answer:** 9 ;; **Final Answer**⏎⏎9 ;; Answer:⏎9 ;; The answer is: 9. ;;
    Therefore, the final answer is **9**. ;; So there are 9 in total. ;; 9 is the answer. ;;
    Tom has 9 apples after buying 4 more. ;; He has 9 apples because he had 4 and got 5. ;;
    The answer is 9. I added 4 and 5. ;; The answer is 9, not 8. ;; It is not 8, it's 9. ;;
    The answer is 9, which is 3 squared. ;; Answer: 9⏎⏎Check: 9 - 5 = 4 ;; That gives us 9. ;;
    She earns $9 in 3 days. ;; It will be done in 9 days. ;; He sold it for $9. ;; 9 km/h ;;
    Ann knits 9 scarves. ;; The tank holds 9 liters of water. ;; The farmer harvests 9 pears. ;;
    They walked a total of 9 miles. ;; The total comes to $9.00. ;; She is left with 9. ;;
    Therefore, 9 students passed. ;; After 3 days, 9 apples remain. ;; He will be 9 years old. ;;
    The number of pupils who did not pass is 9. ;; 9 pupils did not pass. ;; It is 9! Well done ;;
    There are 9 more cats than dogs. ;; He ran 9 times. ;; She needs 9 more. ;; It takes 9 min. ;;
    He has 9 apples (4 red and 5 green). ;; It takes 9 hours, or 540 minutes. ;; x = 9 ;;
    The result is $9$. ;; We get \(9\). ;; So⏎\[⏎4 + 5 = 9⏎\] ;; $$x = \frac{18}{2} = 9$$ ;;
    1. Take 4.⏎2. Add 5.⏎3. That makes 9. ;; - Pens: 4⏎- Books: 5⏎- Total: 9 ;; {"answer": 9} ;;
    The answer is 9.⏎⏎Let me know if you have any other questions! ;; Sure! It is 9 ✅ ;;
    The answer is 8. Wait, it is 9. ;; I think the answer is 9. ;; It is approximately 9. ;;
    Answer: First, 2 + 2 = 4. Then 4 + 5 = 9. ;; She has 4+5=<<4+5=9>>9 pens ;; 答案是 9。 ;;
    Die Antwort ist 9. ;; Mr. Lee pays 9 dollars each. ;; The area is 9 cm². ;; It is 9°C. ;;
    There is no remainder, so it is 9. ;; Ann gave Tom 9 pens. ;; The answer to 4 + 5 is 9. ;;
    The answer to the question "What is 4 + 5?" is 9. ;; 4 + 5 is equal to 9 ;; It is `9`. ;;
    She has 9 cats and dogs in all. ;; Adding 4 and 5, we get 9. ;; He has 9 left over. ;;
    Each of the 3 children gets 9 sweets. ;; x = 4 + 5⏎x = 9 ;; It costs 9$. ;; It is *9*. ;;
    Yes, 9. ;; Left over: 9 ;; She gave $9 to Max. ;; It rose to 9 degrees."""
STATES_NO_NINE = r"""It is 7, 8 or 9. ;; The answer is not 9. ;; It is more than 9. ;; 2+9 ;;
    8 or 9 ;;
    The answer is negative 9. ;; It is minus 9 ;; It is between 8 and 9. ;; It isn't 9. ;; Not 9 ;;
    It is 9 or 10. ;; It is 9, 10 or 11. ;; 7, 8, 9 ;; 7⏎8⏎9 ;; 7 8 9 ;; It is 8-9. ;; 8 to 9 ;;
    It is 8. It is 9. ;; Answer: 8⏎Answer: 9 ;; It is 8, or it is 9. ;; x = 8 or x = 9 ;; 8/9 ;;
    It is at least 9. ;; It is almost 9. ;; It is nearly 9. ;; It exceeds 9. ;; It is over 9 kg. ;;
    The total exceeds 9 apples. ;; It is anything but 9. ;; It is far from 9. ;; It is up to 9. ;;
    It is close to 9. ;; It is a multiple of 9. ;; It is upwards of 9. ;; It is just shy of 9. ;;
    It is no more than 9. ;; It differs from 9. ;; It is unlikely to be 9. ;; It can't be 9. ;;
    It cannot be 9. ;; It might be 9. ;; It will never be 9. ;; She does not have 9 apples. ;;
    I don't think it is 9. ;; I doubt that the answer is 9. ;; 4 + 4 does not equal 9. ;;
    Is it 9? ;;
    9 is wrong. ;; 9 is not the answer. ;; 9 is too small. ;; It is 9 or more. ;; It is 9 or so. ;;
    It is 9 at most. ;; It is 9 apples at least. ;; It is 9 and up. ;; 9+ ;; It is 9 and a half. ;;
    It is 9 million. ;; It is 9 thousand. ;; It is 9 dozen. ;; 9k ;; $9M ;; $9bn ;; 9 tenths ;;
    It is 9 squared. ;; It is 9 factorial. ;; 9 to the power of 2 ;; It is 9 times two. ;; 9² ;;
    It is half of 9. ;; It is twice 9. ;; the square root of 9 ;; It is √9. ;; It is 12 - 9. ;;
    It is 9 plus one. ;; 9 ± 1 ;; ±9 ;; x > 9 ;; x ≠ 9 ;; x != 9 ;; x <= 9 ;; It is 9x. ;; 9π ;;
    It is 9, maybe 10. ;; It is 9 (or 10). ;; It is 9. Or maybe 10. ;; It is 9 or ten. ;; 10 = 9 ;;
    The answer is 9. Actually, it is 10. ;; It is 9, give or take. ;; It is 9 below zero. ;;
    It is 9 out of 10. ;; It is 9:30. ;; It is 3:9. ;; It is 1.9 ;; It is 9.5 ;; It is 19 ;; 9,5 ;;
    2 + 2 = 9 ;; 0 + 9 = ? ;; Step 9 ;; She earns $3 in 9 days. ;; The answer is 8, not 9. ;;
    9-ish ;;
    It is not⏎9 ;; The wrong answer is 9. ;; 答案不是9 ;; It is -9 ;; It is −$9 ;; It is 9 1/2 ;;
    Perhaps 9 apples ;; It is divisible by 9. ;; It is 9 fewer than 20. ;; She has under 9 pens. ;;
    The answer is 9 or maybe not. ;; It is 9 hours and 30 minutes. ;; It is in excess of 9 kg. ;;
    It is 9 but it could also be 10. ;; Neither 8 nor 9 ;; It is 9, unless it is 10. ;;
    The answer is 9. No, that is wrong. ;; It is 9, possibly more. ;; Options: 8, 9 ;; 9 and 10 ;;
    9 can't be right. ;; 9 isn't the answer. ;; If it were 9 ;; It is 9 as well as 10. ;;
    9 point five"""


@pytest.mark.parametrize("reward", NUMERIC)
@pytest.mark.parametrize(
    "frame", ["%s", "Let us see.\nFirst, 1 + 1 = 2.\n%s", "<answer>%s</answer>"]
)
def test_a_sentence_earns_only_if_it_states_the_one_value(reward, frame):
    right, wrong = ([frame % one for one in each(text)] for text in (STATES_NINE, STATES_NO_NINE))
    assert wrongly_scored(reward, "9", right, wrong) == []


@pytest.mark.parametrize("reward", NUMERIC)
def test_a_doubt_counts_in_the_values_clause_but_not_in_its_subject(reward):
    right = r"""The number who do not like tea is \boxed{9}. ;; There is no doubt: it is 9. ;;
        She does not go, so she saves \boxed{9} dollars. ;; The lower bound is \boxed{9}. ;;
        There are \boxed{9} students who like tea or coffee. ;; \boxed{9} 3-digit numbers ;;
        There are 9 two-digit numbers. ;; \boxed{9} values of x ;; 0.45 + 8.55 = 9 ;;
        The number of cars that are not red is \boxed{9}. ;;
        It takes 9 minutes to fill 240 packets."""
    wrong = r"""8 to \boxed{9} ;; from 8 up to \boxed{9} ;; 8 through \boxed{9} ;; Lower bound: 9 ;;
        Guess 1: 8, guess 2: 9 ;; It is 9 more than x ;; It is 9 times x. ;; It is 9 (8 or 10) ;;
        She never has 9 apples. ;; I don't think the total is 9. ;; Maybe the total is 9. ;;
        The total is 8 or the total is 9. ;; The incorrect answer is 9 ;; It is 9, not 9. ;;
        It is 9, which is wrong. ;; It is 9 apples at most, I think. ;; It is 9 in all or ten. ;;
        \boxed{9}. It is not 9. ;; \boxed{9}⏎x = 10 ;; It takes 240 minutes to fill 9 packets."""
    assert wrongly_scored(reward, "9", each(right), each(wrong)) == []
    assert not wrongly_scored(reward, "0.9", ["0.4 + 0.5 = 0.9"], ["0.2 + 0.2 = 0.9"])


@pytest.mark.parametrize(
    ("reward", "answer"),
    [(rewards.number, "9"), (rewards.math, "yes"), (rewards.exact, "yes"), (rewards.choice, "B")],
)
def test_an_answer_that_is_taken_back_earns_nothing(reward, answer):
    kept = each("I hope this helps! ;; No other answer fits. ;; Alternatively, we can use a table.")
    retracted = each("Actually, no. ;; Wait, no. ;; No wait, sorry. ;; But that is incorrect.")
    for mark in (rf"\boxed{{{answer}}}. ", f"The answer is {answer}. ", f"Answer: {answer}\n"):
        right, wrong = ([mark + one for one in later] for later in (kept, retracted))
        assert wrongly_scored(reward, answer, right, wrong) == []


@pytest.mark.parametrize("reward", [*NUMERIC, rewards.exact])
def test_the_text_around_a_box_may_describe_it_and_no_more(reward):
    right = r"""Some reasoning \boxed{9} ;; Die Lösung lautet $\boxed{9}$. ;; \[⏎\boxed{9}⏎\] ;;
        \boxed{9} or 9.0 ;; \boxed{9} hours, or 540 minutes ;; 3 \times 3, or \boxed{9} ;;
        540 minutes or \boxed{9} hours ;; \boxed{9}, after 3 tries ;;
        Whether 7 or 8 come, it is \boxed{9} ;; She needs at least \boxed{9} boxes. ;;
        As x is not negative, x = \boxed{9}. ;; The chance he doesn't win is \boxed{9} percent. ;;
        The final answer is $\boxed{9}$. I hope it is correct. ;; \boxed{9}⏎⏎Check: 9 - 5 = 4. ;;
        \boxed{9}. This is the sum of 4 and 5. ;; \begin{align*} x &= \boxed{9}. \end{align*} ;;
        **\(\boxed{9}\)** ;; - \boxed{9} ;; \boxed{9} pupils like chess or draughts. ;;
        It is \$\boxed{9}. ;; \boxed{9} and we are done. ;; \boxed{9} because 4 + 5 = 9 ;;
        $4 + 5 = \boxed{9}$ ;; \boxed{9}⏎⏎So Tom has 9 apples. ;; x \equiv \boxed{9} \pmod{10}"""
    wrong = r"""\boxed{9} or 10 ;; $10$ or $\boxed{9}$ ;; \(\boxed{9}\), or maybe \(10\). ;;
        \boxed{9}, 10, 11 ;; \boxed{9} \text{ or } x = 10 ;; <answer>9</answer> or 10 ;;
        \boxed{9} pens or 10 pens ;; \boxed{8} pens or \boxed{9} pens ;; \boxed{9} (or 10) ;;
        \boxed{9}, possibly 10 ;; \boxed{9}. Or maybe 10. ;; \boxed{9}⏎⏎Alternatively, 10. ;;
        \boxed{9}, but it could also be 10 ;; \boxed{9}. 10 is also possible. ;;
        \boxed{9} or more ;;
        \boxed{9}. It might be 10 though. ;; \boxed{9} million ;; \boxed{9} + 1 ;; -\boxed{9} ;;
        It is not \boxed{9}. ;; more than \boxed{9} ;; x < \boxed{9} ;; 2 + \boxed{9} ;;
        7, 8, \boxed{9} ;; \boxed{8}. Or \boxed{9} ;; It is \boxed{8} or it is \boxed{9} ;;
        \boxed{9} is wrong ;; \boxed{9} or ten ;; \boxed{9} and 10 ;; #### 9⏎or 10 ;; \boxed{9}/2"""
    assert wrongly_scored(reward, "9", each(right), each(wrong)) == []


@pytest.mark.parametrize("reward", NUMERIC)
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "9000000",
            r"The total is 9 million. ;; \boxed{9 \text{ million}} ;; $9M",
            "9 ;; 9 billion",
        ),
        (
            "1200",
            "**Answer: $1,200** ;; 1.2 thousand ;; 1.2k ;; 1 200 ;; 100 dozen",
            "1,2 ;; 1.200",
        ),
        ("-9", "It is negative 9. ;; It is minus 9. ;; -$9", "9 ;; 12 - 9 ;; 12 minus 9"),
        ("5 cm", r"5 ;; 5 centimetres ;; It is 5cm long.", r"5 km ;; 5 cm^2 ;; 5 cm/s ;; 5%"),
        (r"5 \text{ cm}", r"\boxed{5\,\mathrm{cm}}", r"\boxed{5 \text{ km}} ;; \boxed{5} km"),
        ("$5", "5 dollars ;; It is $5 a day. ;; 5", "5 cents ;; €5"),
        ("5 apples", "5 red apples ;; He has 5 left.", "5 pears"),
        ("60 mph", "60 miles per hour", "60 km/h ;; 60 miles"),
        ("0.5", r"It is 1/2. ;; \boxed{\frac{1}{2}} or 0.5 ;; It is .5", "1/2 or 1/3 ;; 2"),
    ],
)
def test_a_sign_a_magnitude_and_a_unit_are_part_of_the_value(reward, answer, right, wrong):
    assert wrongly_scored(reward, answer, each(right), each(wrong)) == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            r"2\sqrt{3}",
            r"""It is $\sqrt{12}$. Hope this helps! ;; The answer is \(2\sqrt{3}\) cm. ;;
            Thus $x = 2\sqrt{3}$. ;; \boxed{2\sqrt{3} \text{ cm}} ;; So:⏎\[⏎2\sqrt{3}⏎\] ;;
            \boxed{2\sqrt{3} \approx 3.46} ;; **Answer:** $2\sqrt{3}$ ;; #### 2\sqrt{3} ;;
            The side is $\boxed{2\sqrt{3}}$, as we wanted. ;;
            The answer is $2\sqrt3$ because 4 > 3""",
            r"""It is not $2\sqrt{3}$. ;; It is more than $2\sqrt{3}$. ;;
            It is $3$ or $2\sqrt{3}$. ;;
            \boxed{2\sqrt{3}} or 5 ;; \boxed{2\sqrt{3} \text{ million}} ;; \boxed{5 = 2\sqrt{3}} ;;
            \boxed{\text{not } 2\sqrt{3}} ;; \boxed{2\sqrt{3} \text{ or more}} ;;
            -\boxed{2\sqrt{3}} ;;
            \boxed{2\sqrt{3}}, \sqrt{5} ;; \boxed{x > 2\sqrt{3}} ;;
            \boxed{2\sqrt{3} )( 7} ;; \boxed{2\sqrt{3} t} ;; \boxed{2\sqrt{3}} + 1 ;;
            It is not $x = 2\sqrt{3}$ ;; \boxed{2\sqrt{3} ? 5} ;; \boxed{2\sqrt{3} \foo 5}""",
        ),
        (
            r"4:30 \text{ p.m.}",
            r"\boxed{4:30 \text{ p.m.}} ;; It is 4:30 pm. ;; \boxed{4:30\text{ PM}}",
            r"\boxed{4:30 \text{ a.m.}} ;; \boxed{2:15 \text{ p.m.}} ;; It is 4:30 a.m.",
        ),
        (r"\text{4:30 p.m.}", r"\boxed{4:30 \text{ p.m.}}", r"\boxed{\text{4:30 a.m.}}"),
        (r"3\pi \text{ cm}^2", r"\boxed{3\pi}", r"\boxed{3\pi \text{ cm}} ;; \boxed{3}"),
        ("valid", "So the answer is valid. ;; It is **valid**.", "It is not valid. ;; invalid"),
        (r"\text{no solution}", r"\boxed{No solution} ;; There is no solution.", r"\boxed{0}"),
        ("2k", r"\boxed{k + k}", r"\boxed{2000}"),
        ("1, 2", "The roots are $1$ and $2$.", "The roots are $1$, $2$ and $3$. ;; It is 2."),
        ("y = 2x + 3", r"\boxed{y = 3 + 2x}", r"\boxed{y = 2x} ;; 3"),
        ("x + y = 3", r"\boxed{y + x = 3}", r"\boxed{x - y = 3}"),
        (r"\text{(C)}", r"\boxed{\text{(C)}} ;; \boxed{C}", r"\boxed{\text{(D)}}"),
        (r"90^\circ", r"\boxed{90} ;; It is 90 degrees.", r"\boxed{90 \text{ radians}}"),
        ("6 - 5i", r"\boxed{-5i + 6}", r"\boxed{6 + 5i} ;; \boxed{6 - 5}"),
        (r"(-\infty, 0]", r"\boxed{\left(-\infty, 0\right]}", r"\boxed{(-\infty, 0)}"),
        (
            r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
            r"\boxed{\begin{pmatrix}⏎1 \\⏎2⏎\end{pmatrix}}",
            r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}",
        ),
    ],
)
def test_math_parses_the_whole_span_or_nothing(answer, right, wrong):
    assert wrongly_scored(rewards.math, answer, each(right), each(wrong)) == []


def test_what_math_verify_cannot_parse_matches_nothing():
    broken = r"\frac{1}{+} \text{ km}"
    assert rewards.math(boxed(rf"{broken} ;; \frac{{1}}{{+}}"), [broken] * 2) == [None, None]


@pytest.mark.parametrize("reward", [rewards.exact, rewards.math])
def test_a_word_earns_only_if_it_is_the_whole_answer(reward):
    right = r"""Paris ;; So the answer is Paris. ;; **Answer:** Paris ;; The answer is **Paris**. ;;
        \boxed{Paris} is the capital of France. ;; The answer is "Paris". It lies on the Seine. ;;
        \boxed{Paris}, the capital ;; Finally, \boxed{Paris} ;; So, \boxed{Paris} ;;
        It is not Lyon.⏎Answer: Paris⏎⏎Hope this helps!"""
    wrong = r"""\boxed{Paris} or Lyon ;; Lyon or \boxed{Paris} ;; \boxed{Paris}, Lyon ;;
        \boxed{Paris} and Lyon ;; \boxed{Paris} (maybe Lyon) ;; \boxed{Paris}. Or Lyon. ;;
        \boxed{Paris}/Lyon ;; It is not \boxed{Paris} ;; The answer is not Paris. ;;
        The answer is Paris or Lyon. ;; I don't think the answer is Paris. ;;
        Answer: Paris, Texas ;;
        Answer: Lyon⏎Answer: Paris ;; The answer is Paris. Or maybe Lyon. ;;
        \boxed{Paris}, or Lyon ;; Lyon, \boxed{Paris}"""
    assert wrongly_scored(reward, "Paris", each(right), each(wrong)) == []
    assert not wrongly_scored(reward, "False", ["So the answer is False."], tagged("True or False"))


@pytest.mark.parametrize("reward", NUMERIC)
@pytest.mark.parametrize("mark", ["#### 9", r"\boxed{9}", "<answer>9</answer>", "Answer: 9"])
def test_the_line_before_a_mark_does_not_lead_into_it(reward, mark):
    lines = each("""12 - 3 = 9 left over ;; 9 did not buy tea ;; neither red nor green ;; --- ;;
        It is shown below: ;; Maybe there is more ;; 9 more are up than not""")
    assert wrongly_scored(reward, "9", [f"{line}\n{mark}" for line in lines]) == []


def test_exact_does_not_narrow_a_reference_that_holds_the_word_answer():
    record = '{"id": 1, "answer": 3}'
    assert not wrongly_scored(rewards.exact, record, [record], [record.replace("1", "2")])


@pytest.mark.parametrize("answer", [["A", "D"], ("D", "A"), "['A', 'D']", "A, D", [0, 3]])
def test_a_list_of_letters_means_all_of_them(answer):
    right = r"""Answer: A, D ;; A and D ;; (A), (D) ;; D, A ;; \boxed{A, D} ;; a, d ;; ["A", "D"] ;;
        The correct answers are A and D. ;; Answer: (A) and (D), since B is odd. ;; Answer: AD ;;
        Answer: (A) 4, (D) 10 ;; \boxed{A}, \boxed{D} ;; Options A and D are correct."""
    wrong = """Answer: A ;; Answer: D ;; Answer: A or D ;; Answer: A, B, D ;; A, B, C, D ;;
        Answer: A, D or B ;; It is not A and D"""
    options = ["4", "7", "9", "10"]
    assert wrongly_scored(rewards.choice, answer, each(right), each(wrong), choices=options) == []


def test_choice_reads_a_letter_as_number_reads_a_number():
    right = """I choose C. ;; The answer is C) 4 or 5 ;; C. Both A and B ;; Answer: C - otter ;;
        The correct answer is:⏎⏎**C. otter**⏎⏎A is a fish, and B is a bird. ;; (C) 9 + 1 ;;
        A) trout is a fish⏎B) heron is a bird⏎So the answer is C. ;; The answer is option C. ;;
        The mammal is C, the otter. ;; The answer is c. ;; The best answer would be (C). ;;
        Answer: C) Vitamin D ;; **C. T cells** ;; Answer: C⏎⏎A is wrong, and so is B. ;;
        Answer: C⏎Option A calls the trout a mammal, which is incorrect. ;;
        Answer: C⏎⏎Explanation:⏎A) trout is a fish⏎B) heron is a bird"""
    wrong = """It is anything but C. ;; It can't be C. ;; All except C ;; Is it C? ;; C or D ;;
        A) trout⏎B) heron⏎C) otter ;; I don't think it is C. ;; Answer: C, maybe D ;;
        Answer: C. Actually, it is D. ;; It is B, or it is C. ;; It is 5°C ;;
        A to \\boxed{C} ;; All except \\boxed{C} ;;
        Answer: A) Vitamin C ;; Answer: C) Vitamin D or B) Vitamin A"""
    assert wrongly_scored(rewards.choice, "C", each(right), each(wrong)) == []


def test_of_a_cut_off_completion_only_a_closed_mark_counts():
    closed = r"""\boxed{9}. Let me also expl ;; <answer>9</answer> Now ;; #### 9⏎Next we ;;
        Answer: 9⏎To see why, take 4 + ;; <answer>\boxed{9} which"""
    stumps = r"""4 + 5 = 9 ;; The answer is 9 ;; The answer is 9. But ;; #### 9 ;; Answer: 9 ;;
        <answer>9 ;; \boxed{9 ;; \boxed 9 ;; <think>\boxed{9} ;; \boxed{9}. No: \boxed{1 ;;
        Answer: 4 + 5 = 9⏎Then we ;; \boxed{9} or 1 ;; Answer: first add them⏎4 + 5 = 9"""
    right, wrong = (list(map(closed_part, each(text))) for text in (closed, stumps))
    assert wrongly_scored(rewards.number, "9", right, wrong) == []


@pytest.mark.parametrize("reward", NUMERIC)
def test_the_manuals_examples_earn_what_it_says(reward):
    page = (Path(__file__).parents[2] / "docs/data-and-rewards.md").read_text()
    rows = re.findall(r"^\| (`.*) \| ([01]) \|$", page, re.MULTILINE)
    right, wrong = (
        [text for cell, earns in rows if earns == paid for text in re.findall("`(.*?)`", cell)]
        for paid in "10"
    )
    assert min(len(right), len(wrong)) > 5
    assert wrongly_scored(reward, "9", right, wrong) == []
