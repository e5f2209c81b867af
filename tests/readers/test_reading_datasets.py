import json

import datasets
import pytest

from cotinterp.errors import InputError
from cotinterp.readers.questions import read_questions
from cotinterp.tasks.question import Question


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


def labelled(answers, names=("A", "B", "C")):
    rows = [{"question": "Which?", "choices": ["cat", "dog", "eel"], "answer": a} for a in answers]
    classes = datasets.ClassLabel(names=list(names))
    return datasets.Dataset.from_list(rows).cast_column("answer", classes)


def letters(source, **arguments):
    return "".join(q.answer for q in read_questions(source, **arguments))


def test_the_test_split_is_preferred(folder):
    labelled([0]).to_parquet(folder / "train.parquet")
    labelled([1, 2]).to_parquet(folder / "test.parquet")
    assert read_questions(folder)[0] == Question("1", "Which?", ("cat", "dog", "eel"), "B", "pets")
    assert letters(folder, split="train") == "A"
    with pytest.raises(InputError, match=r"Unknown split 'tset'. Did you mean 'test'"):
        read_questions(folder, split="tset")


@pytest.mark.parametrize(
    ("names", "expected"),
    [("ABC", "BC"), ("012", "BC"), ("123", "BC"), ("CAB", "AB"), (("eel", "dog", "cat"), "BA")],
)
def test_a_class_label_declares_what_its_integers_mean(folder, names, expected):
    labelled([1, 2], names).to_parquet(folder / "quiz.parquet")
    assert letters(folder / "quiz.parquet") == expected


def test_a_split_with_hidden_answers_is_refused(folder):
    labelled([-1]).to_parquet(folder / "quiz.parquet")
    with pytest.raises(InputError, match="record 1: the answer '-1' is not among"):
        read_questions(folder / "quiz.parquet")


def test_a_saved_dataset_is_read_in_its_own_order(folder):
    datasets.DatasetDict({"dev": labelled([1, 2, 0]).select([2, 0])}).save_to_disk(folder)
    assert letters(folder) == "AB"


def test_a_subset_is_part_of_the_name(folder):
    labelled([1]).to_parquet(folder / "easy.parquet")
    labelled([2]).to_parquet(folder / "hard.parquet")
    configs = [{"config_name": n, "data_files": f"{n}.parquet"} for n in ("easy", "hard")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert [(q.dataset, q.answer) for q in read_questions(folder, subset="hard")] == [
        ("pets/hard", "C")
    ]
    with pytest.raises(InputError, match=r"cannot be loaded as a dataset.*easy.*hard"):
        read_questions(folder)


def test_cells_of_a_csv_dataset_stay_as_written(folder):
    (folder / "test.csv").write_text("question,A,B,C,answer\nWhich?,007,1.50,None,B\n")
    assert read_questions(folder)[0].options == ("007", "1.50", "None")


def test_dates_in_a_json_dataset_are_never_rewritten(folder):
    record = {"question": "When?", "options": ["2020-01-02", "2021-03-04"], "answer": "B"}
    (folder / "test.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match="record 1: the option should be text"):
        read_questions(folder)


def test_an_id_goes_to_load_dataset(monkeypatch):
    asked = []

    def load_dataset(*arguments):
        asked.append(arguments)
        return datasets.DatasetDict({"validation": labelled([2])})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [(q.dataset, q.answer) for q in read_questions("lab/pets-v1.0")] == [
        ("lab/pets-v1.0", "C")
    ]
    assert asked == [("lab/pets-v1.0", None)]
