"""Reads a row's images, from its message parts and from its image column.

While turns are read, an image only leaves a placeholder in the text. `attach` then reads each
image's file, and puts the image's mark there.
"""

import base64
import re
from collections.abc import Iterator
from typing import Any

from core.data import limits
from core.data.example import ImageFile, Message, ReadFile
from core.data.images import marks
from core.data.images.data_urls import UNKNOWN_TYPE, is_data_url
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath, Fields, Ledger
from core.data.shapes.names import fold, folded, words
from core.data.shapes.values import is_blank

IMAGE_PARTS = folded("image image_url input_image inline_data")
_BYTES_KEYS = ("bytes", "data", "base64")
_SOURCE_KEYS = ("image_url", "url", "image", "source", "inline_data", "path", "file_name", "value")
_FORMAT_KEYS = ("mime_type", "media_type", "format")

# A placeholder holds "@" and the number of an image that the ledger has, or else it waits for an
# image of the column: "#" for the next one, or "#" and an index.
_PLACEHOLDER = re.compile(f"{marks.OPEN}([@#])([0-9]{{0,9}}){marks.CLOSE}")
_NEXT_OF_COLUMN = f"{marks.OPEN}#{marks.CLOSE}"
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{24}")
_WEB_ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://|www\.", re.IGNORECASE)
IMAGE_FILE = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|heic)$", re.IGNORECASE)
_OTHER_MEDIA = {
    "audio": re.compile(r"^data:audio/|\.(wav|mp3|flac|ogg|m4a|opus)$", re.IGNORECASE),
    "video": re.compile(r"^data:video/|\.(mp4|mov|avi|mkv|webm)$", re.IGNORECASE),
}


class NotSupplied(ParseError):
    """An image is named, but did not come with the data."""


def unsupported_medium(name: str) -> str | None:
    """Returns "audio" or "video" if a key or a column is called so."""
    bare = fold(name).removesuffix("s")
    return bare if bare in _OTHER_MEDIA else None


def medium_of_type(kind: str) -> str | None:
    """Returns "audio" or "video" for a type such as `input_audio` or `video/mp4`."""
    return next((word for word in words(kind) if word in _OTHER_MEDIA), None)


def refusal_of(medium: str, what: str) -> ParseError:
    return ParseError(f"{what} holds {medium}, and only text and images are supported. Remove it.")


def placeholder(part: Fields) -> str:
    """Returns the placeholder for an image part, which holds its image or leaves it to a column."""
    if source := _source_in(part):
        return _noted(source, part.place.ledger)
    index = part.take("index")
    return f"{marks.OPEN}#{index if type(index) is int and index >= 0 else ''}{marks.CLOSE}"


def placeholders(value: Any, place: CellPath) -> str:
    """Returns a placeholder for each image in a value that holds one or several."""
    return "".join(_noted(source, place.ledger) for source in _sources(value, place))


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def holds_images(value: Any) -> bool:
    """Whether a cell holds images, or the names of image files."""
    return any(_is_inline(source) or _is_path(source) for source in _sources(value, CellPath()))


def came_with_data(value: Any, read_file: ReadFile | None) -> bool:
    """Whether an image in a cell is there to be read, or should be, as in a zip."""
    try:
        for source in _sources(value, CellPath()):
            if _is_inline(source):
                return True
            if read_file and _is_path(source):
                read_file(source)
                return True
    except ParseError as error:
        return read_file is not None and not isinstance(error, NotSupplied)
    return False


def _is_inline(source: str) -> bool:
    start = source[:200].removeprefix(f"data:{UNKNOWN_TYPE};base64,")
    return source.startswith("data:image/") or _BARE_BASE64.match(start) is not None


def _is_path(source: str) -> bool:
    return IMAGE_FILE.search(source) is not None and not _WEB_ADDRESS.match(source)


def attach(
    turns: list[Message], ledger: Ledger, column: str | None, read_file: ReadFile | None
) -> dict[str, ImageFile]:
    """Replaces the placeholders in the turns by marks, and returns the images' files by key.

    `column` holds the placeholders of the row's image column, and is None if it has no such column.
    """
    if column is None and not any(marks.OPEN in turn["content"] for turn in turns):
        return {}
    asking = [turn for turn in turns if turn["role"] in ("user", "tool")]
    for turn in turns:
        if turn["role"] not in ("user", "tool") and has_placeholder(turn["content"]):
            raise ParseError(
                f"The {turn['role']}'s turn holds an image. Only the turns of the user and of "
                "tools can, so move it to one of those."
            )
    if column is not None:
        for turn in asking:
            turn["content"] = turn["content"].replace(marks.MARKER, _NEXT_OF_COLUMN)
    _place_column(asking, [found[0] for found in _PLACEHOLDER.finditer(column or "")])
    if sum(len(_PLACEHOLDER.findall(turn["content"])) for turn in asking) > limits.MAX_ROW_IMAGES:
        raise ParseError(f"It has more than the limit of {limits.MAX_ROW_IMAGES} images. Split it.")
    sources, files = list(ledger.images), dict[str, ImageFile]()

    def marked(found: re.Match[str]) -> str:
        if not found[2] or int(found[2]) >= len(sources):
            return found[0]  # It is the user's own text.
        file = _file(sources[int(found[2])], read_file)
        key = marks.key_of(file.content)
        paths = file.paths + (files[key].paths if key in files else ())
        files[key] = files.get(key, file)._replace(paths=paths)
        if sum(len(each.content) for each in files.values()) > limits.MAX_ROW_IMAGE_BYTES:
            raise ParseError(limits.IMAGES_TOO_LARGE)
        return marks.mark(key)

    for turn in asking:
        turn["content"] = _PLACEHOLDER.sub(marked, turn["content"])
    return files


def _place_column(asking: list[Message], column: list[str]) -> None:
    """Puts the column's images where the turns wait for them, or else before the first request."""
    texts = "".join(turn["content"] for turn in asking)
    waiting = [index for kind, index in _PLACEHOLDER.findall(texts) if kind == "#"]
    if not waiting:
        unplaced = "".join(image for image in column if image not in texts)
        if unplaced and not asking:
            raise ParseError("It has an image, but no turn of the user to show it in. Add one.")
        if unplaced:
            asking[0]["content"] = unplaced + asking[0]["content"]
        return
    wanted = [int(index or number) for number, index in enumerate(waiting)]
    if set(wanted) != set(range(len(column))):
        raise ParseError(
            f"Its text has places for {len(wanted)} images, and the row gives {len(column)}. Give "
            f"one image in an `image` or `images` column for each {marks.MARKER} or empty image "
            "part. If the column has another name, set data.columns.images."
        )
    images = (column[index] for index in wanted)
    for turn in asking:
        turn["content"] = _PLACEHOLDER.sub(
            lambda found: next(images) if found[1] == "#" else found[0], turn["content"]
        )


def _noted(source: str, ledger: Ledger) -> str:
    """Returns an image's placeholder. Equal sources get the same, so equal turns stay equal."""
    return f"{marks.OPEN}@{ledger.images.setdefault(source, len(ledger.images))}{marks.CLOSE}"


def _sources(value: Any, place: CellPath) -> Iterator[str]:
    """Yields the data URL, address or path of each image in a value."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*[\]{"']|\{\s*["'])""", value):
        value = decoded(value, "The list of images")  # as a CSV file holds it
    for item, at in place.items(value):
        if is_blank(item):
            continue
        source = _source_in(at.open(item)) if isinstance(item, dict) else item
        if not isinstance(source, str):
            raise ParseError(f"An image must be a data URL or a path, but is {brief(item)}.")
        yield source.strip()


def _source_in(fields: Fields) -> str | None:
    """Returns the source in an object, however deeply its vendor nests it."""
    fields.take("type")
    kind = fields.take(*_FORMAT_KEYS)
    if medium := medium_of_type(str(kind)):
        raise refusal_of(medium, "A part")
    if fields.peek("detail") == "auto":
        fields.take("detail")
    if fields.find("file_id"):
        raise ParseError("An image is given by a file id. Give it as a data URL instead.")
    content = fields.take(*_BYTES_KEYS)
    source, place = fields.enter(*_SOURCE_KEYS)
    if isinstance(content, str) and content:
        return content if is_data_url(content) else f"data:{UNKNOWN_TYPE};base64,{content}"
    return next(_sources(source, place), None)


def _file(source: str, read_file: ReadFile | None) -> ImageFile:
    for medium, pattern in _OTHER_MEDIA.items():
        if pattern.search(source[:20]) or pattern.search(source[-20:]):
            raise refusal_of(medium, "An image's place")
    if source.startswith("data:") or _BARE_BASE64.match(source):
        return ImageFile("An image", _from_base64(source))
    if _WEB_ADDRESS.match(source):
        raise NotSupplied(
            "An image is given by a web address, and web addresses are not fetched. Download it, "
            "and give it as a data URL. Training data can also be a zip of a table and its images."
        )
    if read_file is None:
        raise NotSupplied(
            "An image is given by a path, and no files came with the data. Give it as a data URL, "
            "or upload a zip of the table and its images. The command line makes that zip for you."
        )
    return ImageFile(f"The image {brief(source)}", read_file(source), (source,))


def _from_base64(source: str) -> bytes:
    if source.startswith("data:") and not is_data_url(source):
        raise ParseError("An image's data URL must start like data:image/png;base64, and does not.")
    digits = "".join(source.rpartition(",")[2].split()).rstrip("=")
    if len(digits) * 3 // 4 > limits.MAX_IMAGE_BYTES:
        raise ParseError(f"An image {limits.IMAGE_TOO_LARGE}")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ParseError("An image's data URL is not valid base64. Encode it again.") from None
