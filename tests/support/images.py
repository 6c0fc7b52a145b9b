"""Drawn images, and rows that hold them."""

import base64
import io
import json
import zipfile

from PIL import Image, ImageDraw


def drawn(colour="red", size=(64, 48)):
    """Returns a white picture with a coloured rectangle in its upper left part."""
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).rectangle((0, 0, size[0] * 2 // 3, size[1] // 2), fill=colour)
    return picture


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    """Takes a picture, or the bytes of a file."""
    file = picture if isinstance(picture, bytes) else saved(picture)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def asking(*parts):
    """Returns a user's turn in OpenAI's form. Each part is a text, a picture or a file's bytes."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def image_row(picture, question="Which colour?", completion="red"):
    return {"messages": [asking(picture, question), {"role": "assistant", "content": completion}]}


def colour_folder(folder, colours=("red", "blue", "green", "black")):
    """Writes a table and the images that it names, and returns the table's path."""
    (folder / "images").mkdir(parents=True)
    with (folder / "train.jsonl").open("w") as table:
        for colour in colours:
            (folder / "images" / f"{colour}.png").write_bytes(saved(drawn(colour)))
            row = {"image": f"images/{colour}.png", "question": "Which colour?", "answer": colour}
            print(json.dumps(row), file=table)
    return folder / "train.jsonl"


def zipped(files):
    """Returns a zip of the files, which are bytes or texts by their names."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, content in files.items():
            writer.writestr(name, content)
    return archive.getvalue()
