"""Images that come in a zip, in Parquet, or in a data set laid out for the hub."""

import gzip
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from core.data import limits
from core.data.example import BadRow
from core.data.readers import read_file, read_hub
from core.data.shapes import to_examples
from core.data.sources import OpenSource
from core.errors import TuneryError
from core.spec.data import DataSpec, HubData, PathData
from tests.support.images import colour_folder, drawn, saved, zipped

RED, BLUE = saved(drawn("red")), saved(drawn("blue"))
DATA = DataSpec(train="file")


def found(rows):
    """Returns each row's image files, or its line and the reason why it is bad."""
    return [
        (each.line, each.reason)
        if isinstance(each, BadRow)
        else [file.content for file in each.images.values()]
        for each in to_examples(rows, DATA, print)
    ]


def read(folder, content):
    (folder / "upload").write_bytes(content)
    return found(read_file(folder / "upload", DATA, print))


def table(*paths):
    return "image,question,answer\n" + "".join(f"{path},Which?,red\n" for path in paths)


def test_a_zip_is_read_as_people_make_it(tmp_path):
    files = {
        "set/tables/rows.csv": table("a.png", ".\\a.png", "../café 1.PNG", "set/café 1.PNG"),
        "set/tables/a.png": RED,
        unicodedata.normalize("NFD", "set/café 1.PNG"): BLUE,
        "__MACOSX/set/._rows.csv": b"\0",
        "set/README.txt": "Colours.",
    }
    for archive in (zipped(files), gzip.compress(zipped(files))):
        assert read(tmp_path, archive) == [[RED], [RED], [BLUE], [BLUE]]


def test_a_path_cannot_leave_its_archive(tmp_path):
    (tmp_path / "outside.png").write_bytes(BLUE)
    paths = ["a.png", "../outside.png", tmp_path / "outside.png", "C:\\a.png", "outside.png"]
    files = {"rows.csv": table(*paths), "a.png": RED, "../outside.png": BLUE}
    good, *bad = read(tmp_path, zipped(files))
    assert good == [RED] and [line for line, _ in bad] == [3, 4, 5, 6]
    assert ["leads out" in reason for _, reason in bad] == [True, True, True, False]
    assert "'outside.png' is missing" in bad[-1][1]


def test_unusable_archives_are_refused(tmp_path, monkeypatch):
    rows = {"rows.csv": table("a.png"), "a.png": RED}
    for content, words in [
        (zipped({"a.png": RED}), "holds no table"),
        (zipped(rows | {"more.jsonl": "{}"}), "several tables: 'more.jsonl', 'rows.csv'"),
        (zipped(rows)[:-30], "damaged"),
        (zipped({"rows.csv": zipped(rows)}), "not an xlsx"),
    ]:
        with pytest.raises(TuneryError, match=words):
            read(tmp_path, content)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 10)
    assert "'a.png' is larger than the limit" in read(tmp_path, zipped(rows))[0][1]
    monkeypatch.setattr(limits, "RATIO_APPLIES_FROM_BYTES", 1000)
    with pytest.raises(TuneryError, match="200 times its size"):
        read(tmp_path, zipped(rows | {"b.bmp": bytes(2**20)}))


@pytest.mark.parametrize(
    "cell",
    [
        lambda file: file,
        lambda file: {"bytes": file, "path": "a.png"},
        lambda file: [{"bytes": file}],
    ],
    ids=["binary", "struct", "list"],
)
def test_parquet_keeps_its_images_even_if_they_are_broken(tmp_path, cell):
    files = [RED, BLUE, b"\xfe\xfd"]
    rows = [{"image": cell(file), "question": "Which?", "answer": "red"} for file in files]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert read(tmp_path, (tmp_path / "rows").read_bytes()) == [[file] for file in files]


def hub(folder):
    return read_hub(HubData(hub=str(folder)), str(folder), print)


def test_data_sets_give_their_images_in_each_layout(tmp_path):
    import datasets

    named = colour_folder(tmp_path / "named", ["red", "blue"])
    assert found(hub(named.parent)) == [[RED], [BLUE]]
    assert list(vars(next(hub(named.parent)))) == ["line", "fields"]  # what a row's hash is made of

    (tmp_path / "outside.png").write_bytes(RED)
    (named.parent / "images/blue.png").unlink()
    (named.parent / "images/blue.png").symlink_to(tmp_path / "outside.png")
    assert "leads out" in found(hub(named.parent))[1][1]

    for name, file in {"blue": BLUE, "red": RED}.items():
        (tmp_path / "classes" / name).mkdir(parents=True)
        (tmp_path / "classes" / name / "1.png").write_bytes(file)
    examples = list(to_examples(hub(tmp_path / "classes"), DATA, print))
    assert [each.messages[-1]["content"] for each in examples] == ["blue", "red"]
    assert found(hub(tmp_path / "classes")) == [[BLUE], [RED]]

    row = {"file_name": "red/1.png", "caption": "warm"}
    (tmp_path / "classes/metadata.jsonl").write_text(json.dumps(row))
    assert found(hub(tmp_path / "classes")) == [[RED]]

    (tmp_path / "parquet").mkdir()
    stored = datasets.Dataset.from_dict({"image": [{"bytes": RED, "path": None}], "text": ["red"]})
    stored.cast_column("image", datasets.Image()).to_parquet(tmp_path / "parquet/train.parquet")
    assert found(hub(tmp_path / "parquet")) == [[RED]]


def on_server(rig, path):
    return OpenSource(PathData(path=str(path)), "data.train", DATA, rig.plan_task("m"), print).rows


def test_a_table_on_the_server_reads_only_the_files_in_its_folder(rig):
    folder = rig.folder / "set"
    (folder / "images").mkdir(parents=True)
    (folder / "images" / unicodedata.normalize("NFD", "café.png")).write_bytes(RED)
    (folder / "b.png").write_bytes(BLUE)
    (rig.folder / "outside.png").write_bytes(BLUE)
    for name, target in {"in.png": "b.png", "out.png": "../outside.png", "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    good = ["images\\café.png", "in.png", folder / "b.png"]
    outside = ["../outside.png", "out.png", rig.folder / "outside.png"]
    missing = ["none.png", "images", "loop", "a" * 300 + ".png"]
    (folder / "rows.csv").write_text(table(*good, *outside, *missing))
    rows = found(on_server(rig, folder / "rows.csv"))
    assert rows[:3] == [[RED], [BLUE], [BLUE]]
    assert ["leads out" in reason for _, reason in rows[3:]] == [True] * 3 + [False] * 4
    assert all("is missing" in reason for _, reason in rows[6:])

    (folder / "rows.zip").write_bytes(zipped({"rows.csv": table("b.png"), "b.png": RED}))
    assert found(on_server(rig, folder / "rows.zip")) == [[RED]]


def test_a_column_that_only_names_images_leaves_its_table_as_text(rig, tmp_path):
    folder = rig.folder / "set"
    folder.mkdir()
    rows = "scan,question,answer\npage.png,Which?,red\n/scans/2.png,Which?,red\n"
    (folder / "train.csv").write_text(rows)
    assert found(on_server(rig, folder / "train.csv")) == found(hub(folder)) == [[], []]
    assert "is missing" in read(tmp_path, zipped({"train.csv": rows}))[0][1]
    (folder / "page.png").write_bytes(RED)
    assert found(on_server(rig, folder / "train.csv"))[0] == [RED]
