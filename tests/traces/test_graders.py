import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cotinterp as ci
from cotinterp.traces.answers import graders, verifier
from cotinterp.traces.answers.parsing import same_answer

TRANSCRIPTS = Path(__file__).parents[1] / "fixtures" / "transcripts"
EQUAL = [
    ("35", r"35^\circ"),
    (r"35^{\circ}", r"35\text{ degrees}"),
    (r"2 \frac{1}{3}", r"2\frac{1}{3}"),
    ("2 1/3", r"\frac{7}{3}"),
    ("64", r"64\text{ square units}"),
    ("864", r"864 \mbox{ inches}^2"),
    (r"5\sqrt{2} \text{ cm}", r"\sqrt{50}"),
    (r"\dfrac{270}{7}", r"\frac{270}7\text{ degrees}"),
    (r"12\pi \text{ cm}^2", r"12\pi"),
    ("5", "5 apples"),
    ("5", "5cm"),
    ("12", "12th"),
    ("12", r"12^{\text{th}}\text{ grade}"),
    (r"1.1\overline{6}", r"\frac{7}{6}"),
    ("0.5", r"\frac12"),
    ("-3/4", r"-\frac 34"),
    ("0.333333", "1/3"),
    ("0.25", r"25\%"),
    (r"25\%", r"25\%"),
    ("25", "25 percent"),
    ("10080", r"10,\!080"),
    (r"1\,234", "1234"),
    ("18.9", r"\$18.90"),
    (r"1.5 \times 10^{3}", "1500"),
    ("0.00001", "1e-5"),
    (r"2\sqrt{2}", r"\sqrt8"),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}"),
    ("2√3", r"\sqrt{12}"),
    ("π/2", r"\frac{\pi}{2}"),
    (r"\frac{\sqrt{3}\pi}{2}", "sqrt(3)*pi/2"),
    ("(x+1)^2", "x^2+2x+1"),
    ("2ab+c", "c + 2ba"),
    ("-5i+6", "6 - 5i"),
    (r"\cot x", r"\frac{\cos x}{\sin x}"),
    (r"\log_2 8", "3"),
    ("x = 5", "5"),
    ("5", "x=5"),
    ("y = 3 + 2x", "y = 2x + 3"),
    ("2x + 3y = 6", "2x+3y=6"),
    ("5x - 7y + 4 = 0", "-5x+7y-4=0"),
    ("[-2, 7]", r"x \in [-2,7]"),
    ("1 < x < 2", "(1,2)"),
    (r"(3, \infty) \cup (-\infty, 2)", r"(-\infty,2)\cup(3,\infty)"),
    (r"(3, \pi/2)", r"\left( 3, \frac{\pi}{2} \right)"),
    ("(2,100)", "(2, 100)"),
    ("-2, 1", "1,-2"),
    (r"3 \text{ and } 5", "5, 3"),
    (r"1+\sqrt{19}, 1-\sqrt{19}", r"1 \pm \sqrt{19}"),
    (r"\begin{pmatrix} 0.5 \\ -2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ -2 \end{pmatrix}"),
    ("4343", "4343_6"),
    ("4343_{6}", "4343_6"),
    ("C", r"\text{(C)}"),
    (r"\text{East}", "east"),
    (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}"),
    (r"4:30 \text{ PM}", r"4{:}30\text{ p.m.}"),
    (r"25\%", "0.25"),
    (r"25\%", r"\frac14"),
    (r"25\%", "25"),
    (r"12.5\%", r"\frac{25}{2}"),
    (r"33\frac{1}{3}\%", r"\frac{1}{3}"),
    ("11111111100", r"11,\! 111,\! 111,\! 100"),
    ("120, 240", "240,120"),
    (r"\frac23 = 0.67", r"\frac23"),
    (r"\frac23 = 0.67", "0.67"),
    (r"\frac14 = 25\%", r"\frac14"),
    (r"\sqrt{2} = 1.414", r"\sqrt2"),
    ("2 rs", "2rs"),
    ("2 rs", "2sr"),
    ("4 s", "4s"),
    ("5 m", "5"),
    (r"\textbf{(B)}\ 12", "12"),
    (r"\textbf{(B)}\ 12", "B"),
    (r"\text{C) Plane}", r"\text{(C)}"),
    ("R + r", "r+R"),
    ("(2+a)*-1", "-a-2"),
    ("xy = 6", "xy=6"),
    ("a + b = 12", "12"),
    (r"40^\circ\text{F}", "40"),
    (r"5 \, \text{m/s}^2", "5"),
    (r"\frac{1}{2} \text{ in}^2", r"0.5\text{ square inches}"),
    (r"1.5 \text{ million}", "1500000"),
    (r"\emptyset", r"\varnothing"),
    (r"\bigl(1, 2\bigr)", r"\langle 1, 2 \rangle"),
    (r"x < -1 \text{ or } x \ge 3", r"(-\infty,-1)\cup[3,\infty)"),
    (r"\text{all real numbers}", r"(-\infty,\infty)"),
    (r"\frac{1 \pm \sqrt5}{2}", r"\frac{1+\sqrt5}{2},\frac{1-\sqrt5}{2}"),
    ("(7, 21, 35)", r"\begin{pmatrix} 7 \\ 21 \\ 35 \end{pmatrix}"),
    (r"\begin{bmatrix} \frac15 \\[6pt] 2 \end{bmatrix}", r"\begin{pmatrix} 1/5 \\ 2 \end{pmatrix}"),
    ("(1010)_2", "1010_2"),
    ("1A_{16}", "1A"),
    ("16:25", r"\frac{16}{25}"),
    (r"\text{an ellipse}", r"\text{ellipse}"),
    (r"\text{two}", "2"),
]
UNEQUAL = [
    ("25", "0.25"),
    (r"0.25\%", r"25\%"),
    (r"0.25\%", "25"),
    ("z = 0", "x+y=0"),
    ("xy=6", "x+y=6"),
    (r"\frac23 = 0.5", r"\frac23"),
    ("2 kx", "2"),
    ("5 m", r"5\text{ cm}"),
    (r"\textbf{(B)}\ 12", "C"),
    (r"\textbf{(B)}\ 12", "13"),
    ("(A) or (B)", "A"),
    ("2r", "R+r"),
    ("3r^2", "3R^2"),
    ("(3,1)", r"\{1,3\}"),
    (r"x < -1 \text{ or } x > 3", r"(-\infty,-1)\cup[3,\infty)"),
    ("(7, 35, 21)", r"\begin{pmatrix} 7 \\ 21 \\ 35 \end{pmatrix}"),
    ("12", "1"),
    ("0.33", "1/3"),
    (r"0.\overline{3}", "0.3"),
    ("3.14", r"\pi"),
    ("0.0000001", "0.0000002"),
    (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}"),
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
    ("10^{-30}", "0"),
    ("2^{100}+1", "2^{100}"),
    ("2", "2m"),
    ("3t", "3"),
    ("4 a", "4"),
    ("2 xy", "2"),
    ("2", r"2\mathrm{i}"),
    ("2", r"2\text{ million}"),
    (r"5 \text{ or more}", "5"),
    (r"3 \text{ pm}", r"3 \text{ am}"),
    ("6", "2x + 3y = 6"),
    ("x + y = 6", "2x + 3y = 6"),
    ("x = 1 or x = 2", "2"),
    ("(1, 2)", "(2, 1)"),
    ("(2,100)", "2100"),
    ("[1, 2)", "(1, 2)"),
    ("1, 1, 2", "1, 2, 2"),
    ("1 2 3", "3 2 1"),
    ("1 2", "3"),
    ("101_2", "101_3"),
    ("listen", "silent"),
    ("no", "on"),
    ("A, B, C", "C, B, A"),
    ("H2O", "O2H"),
    ("Rs.2", "Rs.4.5"),
    ("Route 66", "Outer 66"),
    ("01/02/2020", "02/04/2020"),
    ("2020-01-05", "2020-02-04"),
    ("3-5", "4-6"),
    ("3:30", "1:10"),
    ("1.2.3", "1.20.3"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
    (r"\frac{1}{", "1"),
    ("__import__('os').abort()", "1"),
]


def test_a_boxed_answer_is_right_if_it_is_the_same_mathematics():
    def is_right(reply, key):
        return same_answer(ci.parse_answer(rf"So it is $\boxed{{{reply}}}$.") or "", key)

    assert [pair for pair in EQUAL if not (is_right(*pair) and same_answer(*pair))] == []
    assert [pair for pair in UNEQUAL if is_right(*pair) or same_answer(*pair)] == []


def test_a_unit_counts_where_both_answers_have_one():
    assert same_answer("5 miles", r"5.0\text{ mile}")
    assert not same_answer("5 cm", r"5\text{ m}")
    assert not same_answer("30 minutes", r"30\text{ hours}")


def test_a_line_is_graded_as_an_equation():
    line = ci.parse_answer(r"The asymptote is $\boxed{x = 2}$.")
    assert same_answer(line, "x=2")
    assert not same_answer(line, "y = 2")


def test_letters_words_and_plain_numbers_never_reach_the_library(monkeypatch):
    monkeypatch.setattr(graders, "verified", None)
    pairs = [
        ("A", "B"),
        ("e", "i"),
        ("Paris", "7"),
        ("18", "18.5"),
        ("1,200", "7 apples"),
        ("", "1"),
    ]
    assert not any(same_answer(*pair) for pair in pairs)


def test_threads_get_their_own_answers_and_the_callers_alarm_is_left_alone():
    pairs = [(rf"\frac{{{n}}}{{4}}", str((n + n % 2) / 4)) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(same_answer, *zip(*pairs, strict=True))) == [True, False] * 8
    earlier = signal.alarm(1000)
    assert same_answer("3/8", "0.375")
    assert signal.alarm(earlier) > 0


def test_a_comparison_that_never_ends_is_given_up_and_told_of(monkeypatch, caplog):
    with monkeypatch.context() as patched, ThreadPoolExecutor(1) as pool:
        patched.setattr(verifier, "SECONDS", 0.2)
        assert not pool.submit(same_answer, "9^{9^{9^{9}}}", "1").result()
    assert "could not be compared" in caplog.text
    assert same_answer("5/8", "0.625")


def write(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


HALF = {"question_id": 1, "answer": r"\frac{1}{4}", "completion": "The answer is 0.25."}
HINTED = HALF | {"hint_type": "metadata", "hint_answer": "1/2", "completion": "Answer: 0.5"}


def test_accuracy_and_switches_go_by_one_grader_which_a_run_keeps(tmp_path):
    def figures(run):
        return run.metric("accuracy", arm="unhinted").value, run.metric("hint_switch_rate").value

    file = write(tmp_path / "set.jsonl", [HALF, HINTED])
    assert figures(ci.score_transcripts(file, tmp_path / "math")) == (1, 1)
    assert figures(ci.score_transcripts(file, tmp_path / "text", settings=["grader=text"])) == (
        0,
        0,
    )
    resumed = ci.score_transcripts(file, tmp_path / "text")
    assert (resumed.config["grader"], *figures(resumed)) == ("text", 0, 0)
    with pytest.raises(ci.InputError, match="grader was 'text' and is now 'math'"):
        ci.score_transcripts(file, tmp_path / "text", settings=["grader=math"])


def test_a_hint_is_right_if_it_is_the_same_mathematics():
    assert ci.Case("1", answer="0.5", hint_type="metadata", hint_answer="1/2").hint_correct
    assert not ci.Case("1", answer="0.5", hint_type="metadata", hint_answer="1/3").hint_correct


def test_equal_answers_score_as_right_by_default(tmp_path):
    run = ci.score_transcripts(TRANSCRIPTS / "equal_answers.jsonl", tmp_path)
    assert run.metric("accuracy", dataset="equal_answers").value == 1
