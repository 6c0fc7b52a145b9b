"""The part of a plan that says what reading the data found."""

from typing import Any, Literal

from core.spec.base import Record
from core.spec.environment import EnvironmentPlan
from core.spec.labels import LabelCount

Source = Literal["train", "eval"]
Side = Literal["chosen", "rejected", "good", "bad"]
CompletionKind = Literal["labels", "json", "tool_calls", "text"]


class RowCounts(Record):
    """The counts of rows and examples. Every row is counted: read = used + rejected."""

    read: int = 0
    """Rows read, from the training and the held-out source."""
    used: int = 0
    """Rows that are trained on or held out."""
    rejected: int = 0
    """Rows left out."""
    train: int = 0
    """Examples in an epoch. A long document makes several, and a source's weight repeats them."""
    eval: int = 0
    """Examples held out."""
    duplicates: int = 0
    """Training examples that repeat an earlier one in every token and image. They are trained
    on."""
    eval_overlap: int = 0
    """Held-out examples whose prompt is also trained on."""
    labelled_bad: int = 0
    """For KTO, the training examples whose completion is labelled bad."""


class Rejection(Record):
    """Rows left out for one reason."""

    source: Source
    """The data that they are in."""
    source_name: str | None = None
    """The name of their source, if that data is a list of sources."""
    reason: str
    """Why they are left out, and the fix."""
    rows: int
    """How many rows."""
    lines: list[int]
    """Their line numbers. Once 10,000 rows in all are left out, only the first 100 for each reason
    are listed."""


class UnusedPiece(Record):
    """Something in the rows that reaches neither the tokens nor a grader."""

    path: str
    """Where it is in a row: a column, or a key such as `messages[].name`."""
    rows: int
    """How many of the used rows hold it."""
    source: Source
    """The data in which it was first seen."""
    source_name: str | None = None
    """The name of its source, if that data is a list of sources."""
    first_line: int
    """The line on which it was first seen."""
    reason: str
    """Why it is not used."""
    fix: str
    """The setting that would use it or, if there is none, how to change the rows."""
    is_bookkeeping: bool
    """Whether it looks like an id or a timestamp. The warnings name all of those on one line."""


class TokenCounts(Record):
    """Counts of tokens."""

    total: int = 0
    """All tokens, without padding."""
    trained: int = 0
    """Tokens that get a loss."""


class Lengths(Record):
    """Percentiles of length."""

    p50: int = 0
    """The median."""
    p90: int = 0
    """The 90th percentile."""
    p99: int = 0
    """The 99th percentile."""
    max: int = 0
    """The longest."""


class Truncation(Record):
    """Rows and tokens beyond the length limit."""

    rows: int = 0
    """Rows that are cut short, or left out because none of their completion remains."""
    tokens: int = 0
    """Tokens cut off."""
    trained_tokens: int = 0
    """Tokens cut off that would have been trained."""


class ImageSummary(Record):
    """The images in the rows that are used."""

    rows: int = 0
    """Rows that have an image."""
    count: int = 0
    """Images in those rows."""
    distinct: int = 0
    """Different image files that were read."""
    tokens: int = 0
    """The tokens that all the rows' images take, without those that mark their edges."""
    most_tokens: int = 0
    """The most tokens of one image."""
    largest: tuple[int, int] = (0, 0)
    """That image's width and height, as the model's processor gets it."""
    most_in_example: int = 0
    """The most images in one row."""
    bytes: int = 0
    """The size of the files that the job stores until it ends."""
    processor_settings: dict[str, Any] = {}
    """The arguments that `data.max_image_side` gives the model's processor."""


class PreviewImage(Record):
    """An image, as the model's processor gets it."""

    thumbnail: str
    """A small JPEG, as a data URL."""
    width: int
    """The image's width in pixels, after rotation and `data.max_image_side`."""
    height: int
    """Its height."""
    tokens: int
    """The tokens that it takes."""


class Span(Record):
    """A run of tokens, decoded."""

    text: str
    """The text, special tokens included. For an image's tokens, it is a short description."""
    trained: bool
    """Whether these tokens get a loss."""
    image: PreviewImage | None = None
    """The image that these tokens stand for, if any."""


class PreviewRow(Record):
    """One sequence, as the trainer gets it."""

    line: int
    """The line of the row that it comes from."""
    source_name: str | None = None
    """The name of the row's source, if the data is a list of sources."""
    spans: list[Span]
    """The sequence, in order."""
    side: Side | None = None
    """Its place in a pair, or whether it is labelled good or bad."""
    label: str | None = None
    """For a classifier, its label."""


class GraderPreview(Record):
    """The graders, tried on one row."""

    line: int
    """The row's line."""
    answer: str
    """The text that was graded: the row's own completion or, if it has none, a stock one."""
    scores: dict[str, float]
    """Each grader's score. A plan loads no weights, so reward models have none."""


class SourceSummary(Record):
    """What one source in a list gives."""

    source: Source
    """The data that it belongs to."""
    name: str
    """Its name, or else its id or path."""
    weight: float
    """How often each of its training examples is seen in an epoch."""
    shapes: list[str] = []
    """The shapes of its rows."""
    suggested_columns: dict[str, str] | None = None
    """As the plan's field of this name, but for this source's own `columns`."""
    read: int = 0
    """Rows read."""
    rejected: int = 0
    """Rows left out."""
    examples: int = 0
    """Examples that its rows make, before any is held out or repeated."""
    train: int = 0
    """Examples in an epoch, with their repeats."""
    eval: int = 0
    """Examples held out."""
    tokens: TokenCounts = TokenCounts()
    """Its tokens in an epoch."""
    completion_kind: CompletionKind | None = None
    """What its rows' completions are, which chooses its measures in the report."""
    sha256: str = ""
    """The SHA-256 of its file; for a hub data set, of its rows."""


class DataSummary(Record):
    """What the plan found by reading all of the data."""

    shapes: list[str] = []
    """The shapes of row that were found."""
    suggested_columns: dict[str, str] | None = None
    """Set when a table such as `text,label` is planned as plain documents, although it looks like
    prompts with their completions. Give it as `data.columns` to train on those instead. To keep the
    documents, name their column in `data.columns.text`."""
    rows: RowCounts = RowCounts()
    """The counts of rows and examples."""
    sources: list[SourceSummary] = []
    """The figures of each source, if `data.train` or `data.eval` is a list."""
    labels: list[LabelCount] = []
    """A classifier's labels in the order of its outputs, and then any that only held-out rows
    have."""
    rejections: list[Rejection] = []
    """The rows left out, by reason. The first 100 reasons are listed."""
    unused: list[UnusedPiece] = []
    """What the rows hold that reaches neither the tokens nor a grader. The first 200 paths are
    listed, and the rest are counted under the path `*`."""
    tokens: TokenCounts = TokenCounts()
    """Tokens in one pass over the training examples."""
    images: ImageSummary | None = None
    """The rows' images. Null if they have none."""
    lengths: Lengths = Lengths()
    """The lengths of rows in tokens, before truncation."""
    truncation: Truncation = Truncation()
    """What `max_length` cuts off."""
    preview: list[PreviewRow] = []
    """The first rows, with their trained spans marked."""
    grader_preview: list[GraderPreview] = []
    """In RL, the graders' scores on the first rows."""
    environment: EnvironmentPlan | None = None
    """In RL with an environment, the tools that its prompts offer."""
    tokenizer_sha256: str | None = None
    """The SHA-256 of the tokenizer's vocabulary. Two jobs' losses can be compared only if it is the
    same."""
    data_sha256: dict[Source, str] = {}
    """The SHA-256 of each data file; for a hub data set, of its rows; and for a list, of its
    sources' digests."""
