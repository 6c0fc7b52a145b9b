"""Workbooks, Parquet files and data sets laid out for the hub."""

import datetime as dt
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from core.data import limits
from core.data.example import BadRow, Row
from core.data.readers import read_file, read_hub
from core.errors import TuneryError
from core.spec.data import DataSpec, HubData

HEADER = ["prompt", "completion"]
MOMENT = dt.datetime(2024, 3, 5, 14, 7, 9)
CALLS = [{"calls": [{"city": "Oslo"}]}, {"calls": [{"days": 3}]}]


def read(path, note=print, **options):
    return list(read_file(path, DataSpec(train="file", **options), note))


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def saved(book, folder, old=b"", new=b""):
    """Saves a workbook, with an edit to its sheet's XML that openpyxl would not write."""
    book.save(folder / "book")
    with (
        zipfile.ZipFile(folder / "book") as source,
        zipfile.ZipFile(folder / "upload", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            assert old in content or "sheet1" not in name
            target.writestr(name, content.replace(old, new) if "sheet1" in name else content)
    return folder / "upload"


def test_cells_are_read_as_shown(tmp_path):
    cases = [
        ("007", "General", "007"),
        ("a_x000D_\nb", "General", "a\nb"),
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (7, "000", "007"),
        (2.675, "0.00", "2.68"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0_);[Red](#,##0)", "(1,235)"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (5550123, "000-0000", "555-0123"),
        (MOMENT, "dd/mm/yyyy", "05/03/2024"),
        (MOMENT, "mm-dd-yy", "2024-03-05"),
        (MOMENT, "ddd, mmmm d, yy h:mm AM/PM", "Tue, March 5, 24 2:07 PM"),
        (MOMENT.time(), "hh:mm:ss", "14:07:09"),
        (dt.timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
    ]
    book = workbook(HEADER, *(["q", value] for value, _, _ in cases))
    for line, (_, code, _) in enumerate(cases, 2):
        book.active.cell(line, 2).number_format = code
    shown = [row.fields["completion"] for row in read(saved(book, tmp_path))]
    assert shown == [text for _, _, text in cases]


def test_a_format_that_is_not_applied_is_noted(tmp_path):
    book, notes = workbook(HEADER, ["q", 0.5]), []
    book.active["B2"].number_format = "# ?/?"
    assert read(saved(book, tmp_path), notes.append)[0].fields["completion"] == "0.5"
    assert "B2 is read as 0.5" in notes[0]


def test_a_sheet_is_read_below_its_title_and_past_its_declared_size(tmp_path):
    book = workbook(["Tickets"], [], HEADER, ["a", "b"], [], ["c"])
    assert read(saved(book, tmp_path, b'ref="A1:B6"', b'ref="A1:A1"')) == [
        Row(4, {"prompt": "a", "completion": "b"}),
        Row(6, {"prompt": "c", "completion": ""}),
    ]


def test_formulas_give_their_saved_result_or_a_bad_row(tmp_path):
    book = workbook(HEADER, ["a", "=1+1"], ["b", "=2+2"], ["c", "#DIV/0!"])
    rows = read(saved(book, tmp_path, b"<f>2+2</f>", b"<f>2+2</f><v>4</v>"))
    assert "no saved result" in rows[0].reason
    assert rows[1].fields["completion"] == "4"
    assert "#DIV/0!" in rows[2].reason


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = workbook(["prompt", "system"], ["a", "Be brief."], ["b"], ["c"])
    book.active.merge_cells("B2:B3")
    systems = [row.fields["system"] for row in read(saved(book, tmp_path))]
    assert systems == ["Be brief.", "Be brief.", ""]


def test_one_of_several_sheets_must_be_named(tmp_path):
    book = workbook(HEADER, ["a", "b"])
    book.create_sheet("Empty")
    for row in (["text"], ["c"]):
        (book["Test"] if "Test" in book else book.create_sheet("Test")).append(row)
    path = saved(book, tmp_path)
    with pytest.raises(TuneryError, match="several sheets: 'Sheet', 'Test'") as error:
        read(path)
    assert error.value.param == "data.sheet"
    assert read(path, sheet="Test") == [Row(2, {"text": "c"})]


@pytest.mark.parametrize("heading", ["About this file", "Instructions"])
def test_the_only_sheet_with_known_columns_is_read_with_a_note(tmp_path, heading):
    book, notes = workbook(HEADER, ["a", "b"]), []
    book.create_sheet("Read me", 0).append([heading])
    assert read(saved(book, tmp_path), notes.append) == [Row(2, {"prompt": "a", "completion": "b"})]
    assert "'Sheet' is read, and not 'Read me'" in notes[0]


def test_a_workbook_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RATIO_APPLIES_FROM_BYTES", limits.MIB)
    path = saved(workbook(HEADER), tmp_path, b"<sheetData>", b"<sheetData>" + b" " * 4_000_000)
    with pytest.raises(TuneryError, match="200 times its size"):
        read(path)


def test_parquet_structs_lose_their_null_padding_also_when_gzipped(tmp_path):
    path = tmp_path / "upload"
    pq.write_table(pa.Table.from_pylist(CALLS), path)
    assert read(path) == [Row(1, CALLS[0]), Row(2, CALLS[1])]
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert [row.fields for row in read(path)] == CALLS


def test_parquet_values_become_plain_json(tmp_path):
    columns = {
        "day": [dt.date(2024, 3, 5)],
        "missing": [float("nan")],
        "small": pa.array([0.1], pa.float32()),
        "raw": ["é".encode()],
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"a": null}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "upload")
    values = list(read(tmp_path / "upload")[0].fields.values())
    assert values == ["2024-03-05", None, 0.1, "é", {"a": 1}, {"a": None}]


def test_a_parquet_row_over_the_limit_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 100)
    pq.write_table(pa.table({"text": ["x" * 101, "ok"]}), tmp_path / "upload")
    assert read(tmp_path / "upload") == [BadRow(1, limits.TOO_LONG), Row(2, {"text": "ok"})]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)


def hub(location, **options):
    rows = read_hub(HubData(hub=str(location), **options), str(location), print)
    return [row.fields if isinstance(row, Row) else row for row in rows]


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n"


def test_hub_csv_and_json_are_not_retyped(folder):
    rows = [{"prompt": "007", "completion": "NA"}, {"prompt": "1.50", "completion": "2024-01-02"}]
    table = "prompt,completion\n007,NA\n1.50,2024-01-02\n"
    write(folder, {"a/train.csv": table, "b/train.json": json.dumps(rows)})
    assert hub(folder, data_dir="a") == rows
    assert hub(folder, data_dir="b") == rows


def test_a_card_can_describe_a_csv_without_a_header(folder):
    config = {"config_name": "default", "data_files": "x.csv", "column_names": HEADER}
    write(folder, {"x.csv": "007,NA\n", "README.md": card(config)})
    assert hub(folder) == [{"prompt": "007", "completion": "NA"}]


def test_config_and_split_choose_the_files(folder):
    configs = [{"config_name": name, "data_dir": name} for name in ("en", "fr")]
    texts = {"en/train.txt": "one\n", "fr/train.txt": "un\n", "fr/test.txt": "deux\n\ntrois\n"}
    write(folder, {"README.md": card(*configs), **texts})
    assert hub(folder, config="fr", split="test") == [{"text": "deux"}, {"text": "trois"}]
    with pytest.raises(TuneryError, match="Splits: 'train', 'test'"):
        hub(folder, config="fr", split="dev")
    with pytest.raises(TuneryError, match="'en', 'fr'"):
        hub(folder)
    with pytest.raises(TuneryError, match="'de'"):
        hub(folder, config="de")


def test_a_bad_row_in_one_of_several_files_names_its_file(folder):
    write(folder, {"train-0.jsonl": '{"text": "a"}\n', "train-1.jsonl": '{"text": \n'})
    good, bad = hub(folder)
    assert (good, bad.line) == ({"text": "a"}, 2)
    assert bad.reason.startswith("train-1.jsonl, line 1:")


def test_hub_parquet_has_no_padding_and_shows_class_names(folder):
    import datasets

    rows = datasets.Dataset.from_list([row | {"label": n} for n, row in enumerate(CALLS)])
    rows = rows.cast_column("label", datasets.ClassLabel(names=["weather", "plan"]))
    rows.to_parquet(folder / "train.parquet")
    assert hub(folder) == [CALLS[0] | {"label": "weather"}, CALLS[1] | {"label": "plan"}]


def test_hub_json_features_are_decoded(folder):
    import datasets

    features = datasets.Features({"calls": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(CALLS, features=features).to_parquet(folder / "train.parquet")
    assert hub(folder) == CALLS


@pytest.mark.parametrize("data_dir", ["../private", "link", "/private", "*"])
def test_data_dir_cannot_leave_the_data_set(folder, data_dir):
    write(folder.parent, {"private/train.csv": "text\nsecret\n"})
    (folder / "link").symlink_to(folder.parent / "private")
    with pytest.raises(TuneryError, match="inside the data set"):
        hub(folder, data_dir=data_dir)


def test_a_card_cannot_point_outside_the_data_set(folder):
    write(folder.parent, {"private/train.csv": "text\nsecret\n"})
    outside = str(folder.parent / "private/train.csv")
    write(folder, {"README.md": card({"config_name": "default", "data_files": outside})})
    with pytest.raises(TuneryError, match="outside itself"):
        hub(folder)


@pytest.mark.parametrize("name", ["json", "csv", "text", "../set", "hf://datasets/json"])
def test_builder_names_give_no_access_to_the_box(folder, monkeypatch, name):
    write(folder, {"private/train.csv": "text\nsecret\n"})
    monkeypatch.chdir(folder)
    with pytest.raises(TuneryError, match="not a hub id"):
        hub(name, data_dir="private")
