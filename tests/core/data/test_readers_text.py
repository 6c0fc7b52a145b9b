"""JSON, CSV and plain text files, as people save them."""

import csv
import gzip
import io
import json
import pickle
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from core.data import limits
from core.data.example import BadRow, Row
from core.data.readers import json_scanner, plain, read_file
from core.errors import TuneryError
from core.spec.data import DataSpec

ROWS = [{"prompt": "Où, et quand?", "completion": "007"}, {"prompt": "a\nb", "completion": "NA"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Où, et quand?",007\n"a\nb",NA\n'
GOOD = '{"text": "ok"}'

seeded = settings(
    derandomize=True,
    database=None,
    max_examples=50,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(content, **options):
        path = tmp_path / "upload"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_file(path, DataSpec(train="file", **options), notes.append))

    return read


def fields(rows):
    return [row.fields if isinstance(row, Row) else row.line for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.replace("\n", "\n\n  \n").rstrip(),
        JSONL.replace("\n", ",\n"),
        JSONL.replace("\n", "\n\ufeff"),
        f"```json\n// my rows\n{JSONL}```\n",
        json.dumps(ROWS),
        json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:]),
        json.dumps({"version": 2, "samples": ROWS, "count": 2}, indent=2),
        "".join(json.dumps(row, indent=4) for row in ROWS),
        CSV,
        CSV.replace("\n", ",\n", 1).replace("007", "007,") + ",,\n",
        'sep=;\nprompt;completion\nOù, et quand?;007\n\n"a\nb";NA',
        'prompt\tcompletion\nOù, et quand?\t007\n"a\nb"\tNA\n',
        'prompt, completion\n"Où, et quand?", 007\n"a\nb", NA\n',
        f"```csv\n{CSV}```\n",
        f"Tickets, May\nExported by,Sales\n\n{CSV}",
        CSV.replace("007\n", "007\n\ufeffprompt,completion\n"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_rows(read, content, newline):
    assert fields(read(content.replace("\n", newline))) == ROWS


@pytest.mark.parametrize("content", [JSONL, CSV])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"],
)
def test_unicode_is_known_without_an_option_also_when_gzipped(read, content, encoding):
    assert fields(read(content.encode(encoding))) == ROWS
    assert fields(read(gzip.compress(content.encode(encoding)))) == ROWS


@pytest.mark.parametrize("content", [JSONL, CSV])
def test_a_code_page_is_asked_for_and_then_read(read, content):
    with pytest.raises(TuneryError, match="is not UTF-8.*cp1252: .*Où") as error:
        read(content.encode("cp1252"))
    assert error.value.param == "data.encoding"
    assert fields(read(content.encode("cp1252"), encoding="cp1252")) == ROWS


def test_a_code_page_does_not_garble_a_utf8_file_of_the_same_job(read, notes):
    assert fields(read(CSV, encoding="cp1252")) == ROWS
    assert "not applied" in notes[0]


def test_damaged_bytes_in_a_declared_encoding_cost_one_row(read):
    assert fields(read(b'{"text": "\xe9"}\n' + GOOD.encode(), encoding="utf8")) == [
        1,
        {"text": "ok"},
    ]


def test_damaged_utf16_costs_one_row_or_is_refused_if_it_is_cut_short(read):
    content = f'{{"text": "\ud83d"}}\n{GOOD}'.encode("utf-16", "surrogatepass")
    assert fields(read(content)) == [1, {"text": "ok"}]
    with pytest.raises(TuneryError, match="cut short, or is not utf-16"):
        read(content[:-1])


def test_unmarked_utf16_that_starts_with_another_script_needs_its_name(read):
    content = "问题,completion\n你好,hello\n".encode("utf-16-le")
    with pytest.raises(TuneryError, match="data.encoding"):
        read(content)
    assert fields(read(content, encoding="utf-16")) == [{"问题": "你好", "completion": "hello"}]


@pytest.mark.parametrize("encoding", ["klingon", "zlib", "unicode_escape", "idna"])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(TuneryError, match="not a known encoding"):
        read(CSV, encoding=encoding)


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ('{"text": "cut', "still open"),
        ('{"text":', "not valid JSON"),
        ("{'text': 'python'}", "double quotes"),
        ('{"text": "a"}, "more": "b"}', "more follows"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": ' + "1" * 5000 + "}", "too many digits"),
        ('{"text": ' + "[" * 64 + "]" * 64 + "}", "nested deeper"),
        ('{"text": ' + "[" * 100_000 + "}", "nested deeper"),
        ('{"text": "a",}', "comma stands before"),
        ("stray words", "not valid JSON"),
        ("42", "must be an object"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_broken_line_costs_only_itself(read, broken, reason, position):
    lines = [GOOD, GOOD]
    lines.insert(position, broken)
    rows = read("\n".join(lines) + "\n")
    assert fields(rows) == [position + 1 if line == broken else {"text": "ok"} for line in lines]
    assert reason in rows[position].reason


def test_a_first_line_cut_after_a_bracket_does_not_swallow_the_next_lines(read):
    assert fields(read(f'{{"messages": [\n{GOOD}\n{GOOD}\n')) == [1, *[{"text": "ok"}] * 2]


def test_reading_goes_on_after_a_broken_pretty_printed_row(read):
    rows = [{"text": "a"}, {"text": "BROKEN", "tags": [{"n": 1}]}, {"text": "c"}]
    content = json.dumps(rows, indent=2).replace("BROKEN", 'two\nlines "quoted"')
    assert fields(read(content)) == [rows[0], 5, rows[2]]


def test_a_broken_one_line_array_is_refused(read):
    with pytest.raises(TuneryError, match="Line 1.*cannot be found"):
        read('[{"text": "a"}, {"text": b}, {"text": "c"}]')


def test_an_array_that_is_cut_short_is_reported(read):
    assert "cut short" in read(f"[\n{GOOD},\n{GOOD},\n")[2].reason


def test_two_wrapped_lists_are_not_chosen_between(read):
    with pytest.raises(TuneryError, match="'train' and 'test'"):
        read(json.dumps({"train": ROWS, "test": ROWS}))


def test_a_single_conversation_is_not_taken_for_a_wrapper(read):
    turns = [{"role": "user", "content": "Hi"}]
    assert fields(read(json.dumps({"messages": turns}, indent=1))) == [{"messages": turns}]
    assert fields(read(f"{json.dumps(turns)}\n" * 2)) == [{"messages": turns}] * 2


def test_a_list_of_strings_is_a_list_of_documents(read):
    assert fields(read('["one", "two"]')) == [{"text": "one"}, {"text": "two"}]


def test_pandas_default_json_gets_the_call_that_mends_it(read):
    with pytest.raises(TuneryError, match='orient="records"'):
        read('{"prompt": {"0": "a", "1": "b"}, "completion": {"0": "c", "1": "d"}}')


def test_numbers_keep_their_spelling_and_stay_valid_json(read):
    row = pickle.loads(pickle.dumps(read('{"a": 19.90, "b": NaN, "c": 1e999}')[0].fields))
    assert str(row["a"]) == "19.90"
    assert json.dumps(row, allow_nan=False) == '{"a": 19.9, "b": null, "c": "1e999"}'


def test_rows_carry_the_line_where_they_start(read):
    assert [row.line for row in read(json.dumps(ROWS, indent=1))] == [2, 6]
    assert [row.line for row in read(CSV + "\nx,y\n")] == [2, 3, 6]


def test_skipped_title_rows_are_noted(read, notes):
    read(f"Tickets\n\n{CSV}")
    assert "Line 3 is read as the header" in notes[0]


@pytest.mark.parametrize("header", ["prompt,completion", "frage,antwort"])
@pytest.mark.parametrize("broken", ['"open,x', "a,b,c", "alone", '"a" b,c'])
def test_a_broken_csv_row_costs_only_itself(read, header, broken):
    rows = read(f'{header}\n{broken}\nc,d\n"e",f\n')
    assert rows[0] == BadRow(2, rows[0].reason)
    assert [list(row.fields.values()) for row in rows[1:]] == [["c", "d"], ["e", "f"]]


def test_unquoted_tsv_keeps_its_quotation_marks(read):
    rows = read('prompt\tcompletion\n"Go," he said\tyes\nb\tc\n')
    assert [row.fields["prompt"] for row in rows] == ['"Go," he said', "b"]


def test_a_single_known_column_is_a_table(read):
    assert fields(read('text\none\n"two, three"\n')) == [{"text": "one"}, {"text": "two, three"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("[]", "no rows"),
        ("prompt,completion\n", "no rows"),
        ("prompt,prompt,completion\na,b,c\n", "'prompt' 2 times"),
        ("Where is my card?,arrival\nIs it lost?,arrival\n", "without a header"),
        ("x,y;z\n1,2;3\n", "data.delimiter"),
        ("<!DOCTYPE html><p>Sign in</p>", "web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"%PDF-1.7", "a PDF"),
        (bytes(range(32)) * 20, "binary"),
        (gzip.compress(JSONL.encode(), mtime=0)[:-12], "cut short"),
        (b"PAR1\x15\x04", "Parquet file is damaged"),
        (b"PK\x03\x04", "xlsx file is damaged"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_unusable_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(TuneryError, match=message):
        read(content)


@pytest.mark.parametrize(
    "prose",
    [
        "Dear team,\n\nThe card came, but late.\nThanks, and goodbye.\n",
        "Day ends, slowly\nRain falls, softly\nNight comes, slowly\n",
        "[Verse 1]\nHello; is it me\nyou want\n",
        "[1] A note.\n[2] Another.\n",
        "# Title\n\n| prompt | answer |\n|---|---|\n| a | b |\n",
        "Question\n\nWhy, though?\nBecause, well, no.\nFine, then.\n",
        "\tIndented first.\n\tAnd second.\n",
        "Chapter 1\n\nShe asked a\nquestion, then left\nthe room, and the\nhouse, for good.\n",
    ],
)
def test_prose_is_read_whole_with_a_note(read, notes, prose):
    assert fields(read(prose)) == [{"text": prose.rstrip()}]
    assert "plain text" in notes[0]


def test_the_format_option_overrules_the_content(read):
    assert fields(read(CSV, format="text")) == [{"text": CSV.rstrip()}]
    assert fields(read("one\n\ntwo\n", format="lines")) == [{"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize("unit", ["A line.\nAnother line.\n\n", "word ", "字"])
def test_a_long_document_is_cut_into_sections_that_lose_nothing(read, unit):
    texts = [row.fields["text"] for row in read(unit * 40_000)]
    assert "".join(texts) == (unit * 40_000).rstrip()
    assert all(text.endswith(unit) for text in texts[:-1])
    assert max(map(len, texts)) <= plain.SECTION_CHARACTERS


def test_a_gzip_bomb_is_refused_before_any_row(tmp_path):
    path = tmp_path / "bomb"
    path.write_bytes(gzip.compress(f"{GOOD}\n".encode() * 70_000) * 100)
    with pytest.raises(TuneryError, match="200 times its size"):
        next(read_file(path, DataSpec(train="file"), print))


def test_a_row_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    endless = "x" * 200_000
    assert read(f'{{"text": "{endless}"}}\n{GOOD}') == [
        BadRow(1, limits.TOO_LONG),
        Row(2, {"text": "ok"}),
    ]
    with pytest.raises(TuneryError, match="Line 2: The row is longer"):
        read(f"prompt,completion\na,{endless}")


@pytest.mark.parametrize("layout", ["[{}]", '{{"data": [{}]}}', "{}"])
def test_memory_stays_far_below_the_size_of_a_one_line_file(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 100_000)
    path = tmp_path / "large"
    path.write_text(layout.format(",".join([json.dumps({"text": "x" * 20_000})] * 500)))
    tracemalloc.start()
    count = sum(isinstance(row, Row) for row in read_file(path, DataSpec(train="file"), print))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500
    assert peak < path.stat().st_size / 4


awkward = st.sampled_from([*'",;\t|\n \\{}[]#', "é", "字", "🙂", "\u2028", "NA", "007", "x" * 200])
texts = st.lists(awkward, max_size=8).map("".join)
tables = st.lists(
    st.fixed_dictionaries({"prompt": texts.map("q{}".format), "completion": texts}),
    min_size=1,
    max_size=6,
)


@seeded
@given(tables, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_table_comes_back_from_csv(read, rows, delimiter, quoting):
    content = io.StringIO()
    writer = csv.DictWriter(content, list(rows[0]), delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert fields(read(content.getvalue())) == rows


@seeded
@given(tables, st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 300))
def test_any_rows_come_back_from_json_wherever_a_read_ends(
    read, monkeypatch, rows, indent, escaped, chunk
):
    monkeypatch.setattr(json_scanner, "_CHUNK", chunk)
    style = {"indent": indent, "ensure_ascii": escaped}
    assert fields(read(json.dumps(rows, **style))) == rows
    assert fields(read(json.dumps({"data": rows}, **style))) == rows
    assert fields(read("\n".join(json.dumps(row, **style) for row in rows))) == rows


@seeded
@given(tables, st.data())
def test_cutting_any_jsonl_line_loses_no_other_row(read, rows, data):
    lines = [json.dumps(row) for row in [*rows, ROWS[0]]]
    index = data.draw(st.integers(0, len(rows)))
    lines[index] = lines[index][: data.draw(st.integers(1, len(lines[index]) - 1))]
    expected = [*rows, ROWS[0]]
    expected[index] = index + 1
    assert fields(read("\n".join(lines))) == expected


@seeded
@given(st.sampled_from([JSONL, CSV, json.dumps(ROWS, indent=1)]), st.binary(max_size=6), st.data())
def test_damage_gives_encodable_rows_or_a_message(read, content, junk, data):
    at = data.draw(st.integers(0, len(content)))
    try:
        rows = read(content.encode()[:at] + junk + content.encode()[at + 2 :])
    except TuneryError as error:
        assert error.message.encode()
    else:
        assert json.dumps([vars(row) for row in rows], ensure_ascii=False, allow_nan=False).encode()
