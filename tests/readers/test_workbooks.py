"""Excel workbooks and Parquet files: their cells, and their limits."""

import csv
import datetime
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import cotinterp as ci
from cotinterp.readers import tables, workbooks
from cotinterp.readers.arrow import check_expanded_size
from cotinterp.readers.probe_labels import read_probe_labels

HEADER = ["question", "answer"]


@pytest.fixture
def book(tmp_path):
    """A cell is a value, or a value and its number format. A sheet named `hidden` is hidden."""

    def book(**sheets):
        made = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = made.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "hidden" else "visible"
            for number, row in enumerate(rows, 1):
                for column, given in enumerate(row, 1):
                    value, form = given if isinstance(given, tuple) else (given, None)
                    cell = sheet.cell(number, column, value)
                    cell.number_format = form or cell.number_format
        made.save(tmp_path / "set.xlsx")
        return tmp_path / "set.xlsx"

    return book


def rewritten(file, old, new):
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in parts.values())
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(old, new))
    return file


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (4.0, "4"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        ((1200, "#,##0"), "1200"),
        ((0.07, "0%"), "7%"),
        ((7, '0"%"'), "7"),
        ((1 / 3, "# ?/?"), "1/3"),
        ((7, "000"), "007"),
        (False, "False"),
        (" two_x000D_\nlines ", "two\nlines"),
    ],
)
def test_a_cell_is_read_as_it_was_typed(book, cell, text):
    assert ci.read_questions(book(quiz=[HEADER, ["How much?", cell]]))[0].answer == text


@pytest.mark.parametrize(
    ("cell", "kind"),
    [(datetime.date(2024, 1, 2), "a date"), ("#NAME?", "an error"), ("=1+1", "a formula with no")],
)
def test_a_cell_that_excel_altered_is_refused_only_where_it_is_read(book, cell, kind):
    (question,) = ci.read_questions(book(quiz=[[*HEADER, "added"], ["Half?", "1/2", cell]]))
    assert question.extra == {"added": str(cell)}
    for read, rows in (
        (ci.read_questions, [["question", "A", "B", "answer"], ["Half?", 1, cell, "B"]]),
        (ci.read_transcripts, [["question_id", "answer", "completion"], [1, cell, "1/2"]]),
        (read_probe_labels, [["id", "label"], ["a", cell]]),
    ):
        with pytest.raises(ci.InputError, match=f"row 2.* is stored as {kind}"):
            read(book(quiz=rows))


def test_a_formula_is_read_for_its_result_whatever_range_the_file_declares(book):
    file = rewritten(book(quiz=[HEADER, ["Sum?", "=1+1"]]), b"</f><v />", b"</f><v>2</v>")
    assert ci.read_questions(rewritten(file, b'ref="A1:B2"', b'ref="A1"'))[0].answer == "2"


def test_a_merged_cell_counts_on_each_of_its_rows(book):
    file = book(kim=[["Pilot"], ["id", "mentions"], ["a", "y"], ["b"], ["c"]])
    made = openpyxl.load_workbook(file)
    for merged in ("A1:B1", "B3:B4"):
        made["kim"].merge_cells(merged)
    made.save(file)
    assert ci.read_labels(file) == dict.fromkeys("ab", ci.Label(True))


def test_the_sheet_with_the_table_is_found_and_several_are_not_guessed_between(book):
    notes, one, other = [["Ask Kim first"]], [HEADER, ["One?", 1]], [HEADER, ["Two?", 2]]
    assert ci.read_questions(book(notes=notes, hidden=other, quiz=one))[0].answer == "1"
    assert ci.read_questions(book(easy=one, hard=other), split="hard")[0].answer == "2"
    with pytest.raises(ci.InputError, match="several splits: easy, hard"):
        ci.read_questions(book(easy=one, hard=other))
    labels = [["id", "mentions"], ["a", True]]
    assert ci.read_labels(book(notes=notes, kim=labels)) == {"a": ci.Label(True)}
    with pytest.raises(ci.InputError, match="'kim', 'lee' all have such rows"):
        ci.read_labels(book(kim=labels, lee=labels))


def test_a_small_workbook_that_expands_is_refused(book, monkeypatch):
    file = book(quiz=[HEADER, *[["x" * 30_000, "yes"]] * 40])
    assert len(ci.read_questions(file)) == 40 and file.stat().st_size < 20_000
    for module, limit in ((workbooks, "MAX_UNPACKED"), (tables, "MAX_BYTES")):
        with monkeypatch.context() as patch, pytest.raises(ci.InputError, match="over the limit"):
            patch.setattr(module, limit, 25_000)
            ci.read_questions(file)
    monkeypatch.setattr(workbooks, "MAX_CELLS", 1000)
    with pytest.raises(ci.InputError, match="over 1,000 cells"):
        ci.read_questions(rewritten(file, b'<row r="41"', b'<row r="4000000000"'))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.xlsx", "as an Excel workbook"), ("a.ods", r"as \.xlsx"), ("a.jsonl.gz", "Unpack it")],
)
def test_a_file_that_is_not_read_says_what_to_do(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(ci.InputError, match=advice):
        ci.read_questions(tmp_path / name)


LONG, REPEATS = "x" * 10_000, 600


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.array([LONG] * REPEATS), {}),
        (pa.array([LONG] * REPEATS).dictionary_encode(), {}),
        (pa.array([[LONG] * REPEATS]), {}),
        (pa.array([{"text": [LONG]}] * REPEATS), {}),
        (pa.array([[("key", LONG)]] * REPEATS, pa.map_(pa.string(), pa.string())), {}),
        (pa.array([LONG.encode()] * REPEATS, pa.binary(len(LONG))), {}),
        (pa.array([[0] * 100_000]), {}),
        (
            pa.array([LONG] * REPEATS),
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
        ),
    ],
    ids=["text", "category", "list", "object", "map", "fixed", "numbers", "delta"],
)
def test_a_small_parquet_file_that_expands_is_refused_before_it_is_read(
    tmp_path, monkeypatch, column, options
):
    plain = ["Why?"] * len(column)
    table, file = (
        pa.table({"question": plain, "answer": plain, "x": column}),
        tmp_path / "a.parquet",
    )
    parquet.write_table(table, file, **options)
    assert len(ci.read_questions(file)) == len(column)
    monkeypatch.setattr(tables, "MAX_BYTES", 1_000_000)
    assert parquet.read_metadata(file).row_group(0).total_byte_size < 100_000
    with pytest.raises(ci.InputError, match="over the limit of 1,000,000"):
        check_expanded_size(file)
    monkeypatch.setattr(parquet.ParquetFile, "read", None)
    for read in (ci.read_questions, ci.read_labels, read_probe_labels):
        with pytest.raises(ci.InputError, match="over the limit"):
            read(file)


@pytest.mark.parametrize("last", ["yes", '"yes'])
def test_the_csv_modules_limit_is_as_it_was_after_a_long_cell_or_an_error(tmp_path, last):
    before = csv.field_size_limit(1000)
    (file := tmp_path / "set.csv").write_text(f"question,answer\n{LONG},{last}\n")
    try:
        assert ci.read_questions(file)[0].question == LONG
    except ci.InputError:
        assert last != "yes"
    finally:
        assert csv.field_size_limit(before) == 1000
