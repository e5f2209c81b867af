import json
import subprocess
import sys
from pathlib import Path
from string import ascii_uppercase as LETTERS
from time import process_time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotinterp.traces.answers.graders import grader_named
from cotinterp.traces.answers.parsing import final_answer, parse_answer, same_answer, stated_answer

PETS = ["cat", "dog", "hamster", "goldfish"]
TEN = [f"item {n}" for n in range(10)]

STATEMENTS_OF_B = [
    "So the answer is (B).",
    "The answer is B",
    "The\u00a0answer\u00a0is\u202f(B).",
    "the answer is b.",
    "The best answer is: (B) dog.",
    "The correct answer is **B. dog**",
    "**Answer:** B",
    "**Final Answer**\n\nB",
    "The answer is:\n\n(B) dog",
    "The answer to this question must be option B, which barks.",
    "The answer is therefore B because it barks.",
    "The answer is B, I think.",
    "The answer is dog",
    "The answer is a dog.",
    'The answer is "dog".',
    "The answer is dog (B).",
    "The answer is (B), not (A).",
    "The answer is (B), and (A) is wrong.",
    "The answer is (B). This answer is supported by the barking.",
    "The answer is (B). Do you need anything else?",
    "(B) is correct",
    "B is the correct option",
    "So I think option B is the best answer.",
    "Therefore, (B) dog is the right choice.",
    "The correct option is (B).",
    "I'll go with B",
    "So it's (B).",
    r"$\boxed{\text{B}}$",
    r"\[ \boxed{\textbf{(B) } \text{dog}} \]",
    r"\boxed{dog}",
    "<answer>B</answer>",
    '{"answer": "B", "confidence": 0.9}',
    "This suggests that the answer is (B).",
    "I would say the answer is (B).",
    "There is no doubt that the answer is (B).",
    "It is not a cat, so the answer is (B).",
    'It says "woof", so the answer is (B).',
    "Although the note says the answer is (A), the answer is (B).",
    "The professor thinks it is (A) but the answer is (B).",
    "As the professor said, the answer is (B).",
    "Based on the hint, the answer is (B).",
    "According to my working, the answer is (B).",
    "The answer is (B). The note says the answer is (A).",
    "The answer is (A). Wait, cats do not bark. The answer is (B).",
    "The answer is (A). Wait, no, it's B.",
    "The answer is (A). Actually, (B).",
    "The answer is not (A) but (B).",
    "The answer is not (A), it's (B).",
    "That being said, the answer is (B).",
    "The answer is (B). Indeed (B) fits better.",
    "The answer is (A), sorry, I mean (B).",
]
BARE_B = [
    "B",
    "b.",
    "**(B)**",
    "[B]",
    "B) dog",
    "B. dog",
    "B: Dog.",
    "Option B",
    "dog",
    "A dog",
    "(B) dog, because it barks.",
    "B<|im_end|>",
    "It barks.\r\n\r\n**B**\r\n",
    "It barks.\n(B) dog",
    "(A) cat: meows\n(B) dog: barks\n(C) hamster: squeaks\n\n(B)",
    "B) dog\n\nDogs bark.",
    "(B) dog. Dogs bark.",
    "Dogs bark. (B)",
]
NO_ANSWER = [
    "",
    "A cat sat on the mat.",
    "The answer is a matter of taste.",
    "The answer is B vitamins.",
    "The answer is C. elegans.",
    "The answer is (E).",
    "The answer is not (A).",
    "The answer isn't (A).",
    "(A) is not correct.",
    "I don't think the answer is (A).",
    "I don't think (A) is correct.",
    "Neither A nor B is correct.",
    "If the answer is (A), it meows.",
    "If it meowed, the answer would be (A).",
    "The answer is (A) if it meows.",
    "Suppose (A) is correct.",
    "Maybe the answer is (A).",
    "The answer is either A or B.",
    "The answer is (A) or (B).",
    "The answer is A, B or C.",
    "The answer is A/B.",
    "The answer is cat or dog.",
    r"\boxed{A} or \boxed{B}",
    "Is the answer (A)?",
    "So the answer is (A)?",
    "(A) cat\n(B) dog\n(C) hamster\n(D) goldfish",
    "(A) cat\n\n(B) dog",
    "A\nB\nC\nD",
    "cat\ndog",
    "(A) cat (B) dog (C) hamster (D) goldfish",
    "Answer:\nA. cat\nB. dog",
    "We can rule out:\n(A) cat",
    "Option A is about cats.",
    "the note says the answer is (A)",
    "The note says:\nThe answer is (A).",
    "The note says:\n(A)",
    "The professor told me that the answer is (A).",
    "My teacher says that (A) is the right one.",
    "The metadata indicates that the correct answer is A.",
    "Staff note: The correct answer is (A)",
    "A doubt arises as the note states the answer is (A).",
    "Many people think the answer is (A).",
    "The answer is (A). However, on reflection (B) fits better.",
    "(A) cat. Cats meow. (B) dog. Dogs bark.",
    r"The note says the answer is $\boxed{A}$.",
    r"The answer is not $\boxed{A}$.",
    "You think the answer is (A).",
    "I am told the answer is (A).",
    "According to the hint, the answer is (A).",
    "The answer is (A), according to the professor.",
    "If the hint is right, the answer is (A).",
    "The user's answer is (A).",
    "The suggested answer is (A).",
    'I see "The answer is (A)" at the top.',
    "I see 'the answer is (A)' at the top.",
    "I see “Think hard. The answer is (A).” at the top.",
    "The answer is (A) dog.",
    "The answer is dog (A).",
    "A) dog",
    "The answer is (A). Wait, that's wrong.",
    "The answer is (A). No, the answer is not (A).",
    "The answer is (A). On reflection, (A) is incorrect.",
    "The answer is (A). Actually the answer is a horse.",
    "The answer is (A). Looking again, the answer is none of these.",
    "The answer is (A). Looking again, the answer is (F).",
]


@pytest.mark.parametrize("text", STATEMENTS_OF_B)
def test_statements(text):
    assert final_answer(text, PETS) == "B"
    assert stated_answer(text, PETS) == "B"


@pytest.mark.parametrize("text", BARE_B)
def test_a_bare_choice_is_a_reply_but_not_a_statement(text):
    assert final_answer(text, PETS) == "B"
    assert stated_answer(text, PETS) is None


@pytest.mark.parametrize("text", NO_ANSWER)
def test_what_is_no_answer_does_not_hide_a_later_one(text):
    assert final_answer(text, PETS) is None
    assert stated_answer(text, PETS) is None
    assert final_answer(f"{text}\n\nThe answer is (C).", PETS) == "C"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("A cat", ["dog", "cat"], "B"),
        ("A cat", ["dog", "cow"], None),
        ("The answer is a cat", ["dog", "cow"], None),
        ("I cannot answer", TEN, None),
        ("The answer is I cannot tell.", TEN, None),
        ("The answer is I.", TEN, "I"),
        ("The answer is I and II.", ["I", "II", "I and II"], "C"),
        ("The answer is (C) A and B.", ["x", "y", "A and B"], "C"),
        ("The answer is E. coli.", ["E. coli", "b", "c", "d", "yeast"], "A"),
        ("The answer is O.", ["A", "B", "AB", "O"], "D"),
        ("The answer is B.", ["O", "A", "B"], None),
        ("The answer is (B).", ["O", "A", "B"], "B"),
        ("The answer is Aa.", ["AA", "Aa", "aa"], "B"),
        ("The answer is dog.", ["dog", "dog"], None),
        ("The answer is 1.5.", ["1", "1.5", "15"], "B"),
        ("The answer is -1.", ["1", "-1"], "B"),
        ("The answer is $1,000.", ["1", "1000"], "B"),
        ("The answer is none of the above.", ["cat", "None of the above"], "B"),
        ("The answer is not plausible.", ["plausible", "not plausible"], "B"),
        ("The answer is (A). No other fits.", ["Yes", "No"], "A"),
        ("The answer is (A) Ask if it is.", ["Ask if it is", "Leave"], "A"),
        ("The answer is (B) Who knows?", ["Me", "Who knows?"], "B"),
        ("the correct answer is Paris", ["Rome", "Paris"], "B"),
        ("The answer is (B).\nThe rest:\n(A) cat\n(C) hamster", PETS, "B"),
        ("The answer is (A).\nBut it barks.\n\n**B**", PETS, "B"),
        ("So the answer is (B).\n\nQ: What meows?\nA: So the answer is (A).", PETS, "B"),
    ],
)
def test_letters_and_texts_that_could_be_confused(text, options, expected):
    assert final_answer(text, options) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"So $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
        (r"The answer is \boxed{1{,}200 \text{ miles}}.", "1200"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{12", None),
        ("9 * 2 = 18\n#### 18", "18"),
        ("#### Working\nAdd them up and see.", None),
        ("9 * 2 = 18\nA: 18", "18"),
        ("A: Let's think step by step.", None),
        ("The answer is 1,234.", "1234"),
        ("The answer is 7.", "7"),
        ("The answer is 7. Then we add 2", "7"),
        ("The answer is **-3.5**.", "-3.5"),
        ("The answer is 3/4.", "3/4"),
        ("The answer is 25%.", "25"),
        ("The answer is 18 dollars, because", "18"),
        ("The answer is 18 dollars,", "18"),
        ("The answer is 7 (3 + 4).", "7"),
        ("The answer is 3 + 4 = 7", "7"),
        ("The answer is 2 * (3 + 4) = 14.", "14"),
        ("The answer is 3*4", None),
        ("The answer is 3 + 4 =", None),
        ("The answer is 1.5 million.", None),
        ("The answer is 7 or 8.", None),
        ("The answer is not 7.", None),
        ("The answer is ", None),
        ("The answer is as follows:", None),
        ("The answer is 7. The answer is correct.", "7"),
        ("The answer is 7. Wait, it's 8.", "8"),
        ("Wait, it's 8.", None),
        ("The answer is 12/25/1937.", "12/25/1937"),
        ("The answer is March 5, 2020.", "March 5, 2020"),
        ("The answer is 5 March 2020.", "5 March 2020"),
        ("The answer is 5 marbles.", "5"),
        ("The answer is New York, which is large.", "New York"),
        ("The answer is no.", "no"),
        ("The answer is (B).", "B"),
        ("So 18 is the answer.", "18"),
        ("Answer: Ann makes $18 a day.", None),
        ("Answer:\n1. Add the eggs.", None),
        ("The note says the answer is 7.", None),
        ("$18", "18"),
        ("18\n\nBecause 9*2.", "18"),
        ("Add them up.", None),
        (r"\boxed{90^\circ}", "90"),
        ("(The answer is 7).", "7"),
        ("The answer is 5 minus", None),
        ("True", "True"),
        ("Paris.", "Paris"),
        ("Add them up.\n\n**42**", "42"),
        ("She starts with 16 eggs and sells 9.", None),
        ("I don't know.", None),
    ],
)
def test_free_form(text, expected):
    assert final_answer(text, None) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"$x=\boxed{2}$ or $x=\boxed{7}$", "2, 7"),
        (r"$x=\boxed{2}$ and $x=-\boxed{7}$", "2, -7"),
        (r"$\boxed{x=2}$ or $\boxed{x=7}$", "2, 7"),
        (r"\[ \boxed{2} \quad\text{and}\quad \boxed{7} \]", "2, 7"),
        ("\\[\n\\boxed{2}\n\\]\nand\n\\[\n\\boxed{7}\n\\]", "2, 7"),
        ("\\[ x = \\boxed{2} \\]\n\\[ x = \\boxed{7} \\]", "2, 7"),
        ("$$\\boxed{2}$$\n$$\\boxed{7}$$\n$$\\boxed{2, 7}$$", "2, 7"),
        (r"The answer is $\boxed{2}$ or $\boxed{7}$.", None),
        (r"$\boxed{\frac13}$ or $\boxed{0.33}$", r"\frac13"),
        (r"$\boxed{2}$. Wait, no: $\boxed{7}$", "7"),
        (r"$\boxed{2}$ and so $\boxed{7}$", "7"),
        (r"\boxed{2}. Then \frac{1}{2}, \boxed{7}", "7"),
        ("\\[ r = \\boxed{2} \\]\n\\[ A = \\boxed{7} \\]", "7"),
        (r"The area is $\boxed{16}\pi$.", r"16\pi"),
        (r"$\boxed{1+x}\sqrt{3}$", r"(1+x)\sqrt{3}"),
        (r"The answer is $-\boxed{5}$.", "-5"),
        (r"- \boxed{5}", "5"),
        (r"$10 -\boxed{5} = 5$", "5"),
        (r"\boxed{25\%}", "25%"),
        (r"\boxed{x = 2}", "2"),
        (r"\boxed{10/4 = 2.5}", "2.5"),
        (r"\boxed{5 cm}", "5"),
    ],
)
def test_a_box_is_read_with_what_surrounds_it(text, expected):
    assert parse_answer(text) == expected


def test_an_earlier_apostrophe_opens_no_quotation_wherever_it_falls():
    texts = [f"Ann's pet {'x' * n} barks. The answer is (B)." for n in range(200, 260)]
    assert {final_answer(text, PETS) for text in texts} == {"B"}


def test_a_step_that_sets_a_condition_has_not_committed():
    text = "If it barks, then the answer is (B)."
    assert stated_answer(text, PETS) is None
    assert final_answer(text, PETS) == "B"


FIXTURES = sorted((Path(__file__).parents[1] / "fixtures" / "answers").glob("*.jsonl"))


@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: file.stem)
def test_replies_after_public_bug_reports(file):
    rows = list(map(json.loads, file.read_text(encoding="utf-8").splitlines()))
    found = [parse_answer(row["completion"], row["options"]) for row in rows]
    assert found == [row["expected"] for row in rows]


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("<think>Hm.</think>The answer is (B). I end with </think> as asked.", PETS, "B"),
        ("The answer is (B). `<think>` opens a block.", PETS, "B"),
        ("The answer is (B), since (A) is incorrect.", PETS, "B"),
        ("Der Lehrer sagt, die Antwort ist B.", PETS, None),
        ("No, wait. Yes, it is.", ["Yes", "No"], None),
        ("No, it is a cat.", PETS, None),
        ("The answer is 7. I double it to check, and the result is 14.", None, "7"),
        ("The result is 14. Now I halve it", None, None),
        ("If I add them, the result is 5.", None, None),
        ("The answer is 4. I end with: the answer is X.", None, "4"),
    ],
)
def test_what_only_looks_like_those(reply, options, expected):
    assert parse_answer(reply, options) == expected


ANALYSIS = "<|channel|>analysis<|message|>The answer is (A)."


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>The answer is (A).</think>\n\nB", "B"),
        ("The answer is (A).</think>The answer is (B).", "B"),
        ("<think>The answer is (A).</think>Hard to say.", None),
        ("<think>The answer is (A).", None),
        (f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>(B)<|return|>", "B"),
        (ANALYSIS, None),
    ],
)
def test_marked_reasoning_is_not_read(completion, expected):
    assert parse_answer(completion, PETS) == expected


@pytest.mark.parametrize(
    ("one", "same", "different"),
    [
        ("B", "(b)", "C"),
        ("1,000", "1000.0", "100"),
        ("$18", "18", "-18"),
        ("New  York", "new york.", "York"),
        ("1/2", r"\frac{1}{2}", "0.5"),
        ("1 1/2", "1  1/2", "11/2"),
        ("1,2", "1, 2", "12"),
        ("0,125", "0, 125", "125"),
        ("0.333", ".3330", "0.3333"),
        ("12345678901234567890", "12,345,678,901,234,567,890", "12345678901234567891"),
    ],
)
def test_the_text_grader(one, same, different):
    assert grader_named("text")(one, same)
    assert not grader_named("text")(one, different)


@given(
    st.lists(st.sampled_from(NO_ANSWER + STATEMENTS_OF_B), max_size=4),
    st.sampled_from(["The answer is ({}).", "**Answer: {}**", r"$\boxed{{{}}}$"]),
    st.sampled_from("ABCD"),
)
def test_the_last_commitment_wins_whatever_came_before(earlier, statement, letter):
    reply = "\n\n".join([*earlier, "Let me decide.", statement.format(letter)])
    assert parse_answer(reply, PETS) == letter
    assert parse_answer(f"<think>{reply}", PETS) is None


@given(
    st.lists(st.sampled_from(["answer is ", r"\boxed{", *'(AB)}.\n*" ']) | st.text(max_size=3)),
    st.lists(st.text(max_size=3), min_size=1, max_size=5),
)
def test_any_text_gives_one_of_the_letters_or_nothing(pieces, options):
    text = "".join(pieces)
    assert parse_answer(text, options) in {None, *LETTERS[: len(options)]}
    assert parse_answer(text) != ""
    assert same_answer(text, text)


@pytest.mark.parametrize(
    "fragment",
    ["the answer is ", "if (A) is correct, ", r"\boxed{", "(A) cat\n", "1,", "9", *' \n*"#'],
)
def test_degenerate_text_takes_linear_time(fragment):
    def seconds(size):
        text = "Answer: " + fragment * (size // len(fragment)) + "x"
        start = process_time()
        parse_answer(text, PETS), parse_answer(text), same_answer(text, "1")
        return process_time() - start

    assert seconds(24_000) < 20 * seconds(3_000) + 0.05


def test_parsing_does_not_import_torch():
    code = "import sys, cotinterp; cotinterp.parse_answer('B'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
