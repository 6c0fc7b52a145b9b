"""The `data` section of a job spec."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from core.spec.base import SpecSection, invalid

MAX_SOURCES = 1000
MAX_WEIGHT = 100
TrainOn = Literal["all_turns", "last_turn"]
OnBadRow = Literal["fail", "skip"]
TextFormat = Literal["json", "csv", "text", "lines"]


class HubData(SpecSection):
    """A data set that is loaded with the `datasets` library."""

    hub: str = Field(min_length=1, max_length=1000)
    """A hub id, or a folder laid out like a hub data set under `TUNERY_DATA_ROOTS`."""
    config: str | None = None
    """The data set's configuration, if it has several."""
    data_dir: str | None = None
    """A folder inside the data set."""
    split: str = "train"
    """The split to read."""
    revision: str | None = None
    """A branch, tag or commit."""


class PathData(SpecSection):
    """A file that is already on the server."""

    path: str = Field(min_length=1, max_length=4096)
    """An absolute path under one of the folders in `TUNERY_DATA_ROOTS`."""


class SampleData(SpecSection):
    """A small data set that ships with Tunery, for trying it out."""

    sample: Literal["tickets"]
    """`tickets` holds support messages, each with one line of triage as its completion."""


class PredictionsData(SpecSection):
    """The rows that a `predict` job has answered, each with the model's completion in place of its
    own. The prompts are made as in that job, unless `data` says otherwise."""

    predictions: str = Field(min_length=1, max_length=100)
    """The id of a `predict` job that has succeeded."""
    keep: Literal["all", "finished", "correct"] = "all"
    """Which completions to use: all, those that were not cut off, or those that are also right."""


class Columns(SpecSection):
    """Which column plays which role. Give it only if the columns are not detected correctly."""

    prompt: str | None = None
    """The user's request: text or a list of messages."""
    completion: str | None = None
    """The completion to train on: text or a list of messages."""
    reasoning: str | None = None
    """The thinking that comes before the last completion. This column is never detected, so it must
    be named here."""
    messages: str | None = None
    """A whole conversation, in OpenAI or ShareGPT form."""
    text: str | None = None
    """A plain document, all of whose tokens are trained on. For a classifier, the text to label."""
    system: str | None = None
    """The system message."""
    input: str | None = None
    """Text that follows the prompt, as in Alpaca."""
    history: str | None = None
    """Earlier turns as [request, completion] pairs, as in Alpaca."""
    tools: str | None = None
    """Tool definitions: a list, or a list written as JSON."""
    chosen: str | None = None
    """The better completion of a pair."""
    rejected: str | None = None
    """The worse completion of a pair."""
    ranked: str | None = None
    """A list of completions, best first."""
    label: str | None = None
    """Whether the completion is good (true) or bad (false). For a classifier, the text's label."""
    images: str | None = None
    """One image or a list of them: data URLs, paths inside a zip, or Parquet's image values."""


class SourceOptions(SpecSection):
    """What each source in a list may set. A reading option that is null is taken from `data`."""

    name: str | None = Field(None, min_length=1, max_length=300)
    """What the plan and the report call the source. By default, its id or path."""
    weight: float = Field(1, gt=0, le=MAX_WEIGHT)
    """How often each of its training rows is seen in an epoch. 3 repeats every row three times, and
    0.5 takes half of the rows, chosen by `training.seed`."""
    max_rows: int | None = Field(None, ge=1, le=10**12)
    """Read only this many rows from its start."""
    columns: Columns | None = None
    """Its own column mapping, which replaces that of `data`. `{}` detects the columns."""
    prompt_template: str | None = Field(None, max_length=100_000)
    """Its own prompt template. `""` turns off that of `data`."""
    system_prompt: str | None = Field(None, max_length=100_000)
    """Its own system message. `""` turns off that of `data`."""
    train_on: TrainOn | None = None
    """Which of its assistant's turns get a loss."""
    on_bad_row: OnBadRow | None = None
    """What becomes of its malformed rows."""
    format: TextFormat | None = None
    """Its format, if that is not detected correctly."""
    encoding: str | None = Field(None, max_length=40)
    """Its encoding, if it is not Unicode."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """Its separator, if it is an ambiguous CSV file."""
    sheet: str | None = Field(None, max_length=200)
    """Its sheet, if it is an xlsx file with several."""

    def reading_options(self) -> dict[str, Any]:
        """Returns the fields of `data` that this source replaces, with their values."""
        given = {name: getattr(self, name) for name in READING_OPTIONS}
        turned_off = ("", Columns())
        return {k: None if v in turned_off else v for k, v in given.items() if v is not None}


READING_OPTIONS = [name for name in SourceOptions.model_fields if name not in ("name", "weight")]
PROMPT_OPTIONS = ("columns", "prompt_template", "system_prompt")


class _Upload(SpecSection):
    file: str = Field(min_length=1, max_length=100)
    """A file id from `POST /v1/files`."""


class ListedFile(SourceOptions, _Upload):
    """An upload, as one of several sources."""


class ListedHub(SourceOptions, HubData):
    """A hub data set, as one of several sources."""


class ListedPath(SourceOptions, PathData):
    """A file on the server, as one of several sources."""


class ListedSample(SourceOptions, SampleData):
    """A data set that ships with Tunery, as one of several sources."""


class ListedPredictions(SourceOptions, PredictionsData):
    """The rows that a `predict` job has answered, as one of several sources."""


def _source_kind(source: Any) -> str | None:
    if isinstance(source, str | list):
        return "<file>" if isinstance(source, str) else "<list>"
    fields = source if isinstance(source, dict) else getattr(source, "__dict__", {})
    keys = ("hub", "path", "sample", "predictions")
    return next((f"<{key}>" for key in keys if key in fields), None)


def _listed_kind(source: Any) -> str | None:
    is_file = isinstance(source, ListedFile) or (isinstance(source, dict) and "file" in source)
    return "<file>" if is_file else _source_kind(source)


def _as_listed(source: Any) -> Any:
    return {"file": source} if isinstance(source, str) else source


def _file_object_as_list(source: Any) -> Any:
    return [source] if isinstance(source, dict) and "file" in source else source


ListedSource = Annotated[
    Annotated[ListedFile, Tag("<file>")]
    | Annotated[ListedHub, Tag("<hub>")]
    | Annotated[ListedPath, Tag("<path>")]
    | Annotated[ListedSample, Tag("<sample>")]
    | Annotated[ListedPredictions, Tag("<predictions>")],
    Discriminator(
        _listed_kind,
        custom_error_type="invalid_data_source",
        custom_error_message='Give a file id, {"file": …}, {"hub": …} or {"path": …}.',
    ),
    BeforeValidator(_as_listed),
]
OneSource = str | HubData | PathData | SampleData | PredictionsData
DataSource = Annotated[
    Annotated[str, Tag("<file>")]
    | Annotated[HubData, Tag("<hub>")]
    | Annotated[PathData, Tag("<path>")]
    | Annotated[SampleData, Tag("<sample>")]
    | Annotated[PredictionsData, Tag("<predictions>")]
    | Annotated[list[ListedSource], Field(min_length=1, max_length=MAX_SOURCES), Tag("<list>")],
    Discriminator(
        _source_kind,
        custom_error_type="invalid_data_source",
        custom_error_message='Give a file id from POST /v1/files, {"hub": …} or {"path": …}.',
    ),
    BeforeValidator(_file_object_as_list),
]


class DataSpec(SpecSection):
    """The data, and how to read it."""

    train: DataSource | None = None
    """The training data: a file id, `{"hub": …}`, `{"path": …}`, `{"sample": …}` or
    `{"predictions": …}`, or a list of sources such as `{"file": …, "weight": 3}`. It is required,
    except for `evaluate` and `predict`."""
    eval: DataSource | None = None
    """The held-out (validation) data, or the rows that a `predict` job answers, given as `train`
    is. If null, a random share of each source of `train` is held out, chosen by `training.seed`."""
    eval_fraction: float = Field(0.1, ge=0, le=0.5)
    """The share of `train` to hold out when `eval` is null. 0 holds out nothing."""
    max_eval_rows: int = Field(500, ge=1, le=10**12)
    """The most rows that `eval_fraction` holds out."""
    max_rows: int | None = Field(None, ge=1, le=10**12)
    """Read only this many rows from the start of each source, for a quick trial."""
    columns: Columns | None = None
    """Which column plays which role, if that is not detected correctly."""
    prompt_template: str | None = Field(None, max_length=100_000)
    """Builds the prompt from columns: `Classify: {text}`. Write a literal brace twice."""
    system_prompt: str | None = Field(None, max_length=100_000)
    """A system message for every row that has none of its own."""
    inherit: bool | None = None
    """Take what is left out of `columns`, `prompt_template`, `system_prompt` and `max_image_side`
    from the job in `model`, or from the job whose predictions are the data. If null, a `predict`
    job and a job on predictions do so, and others do not."""
    train_on: TrainOn = "all_turns"
    """Which of the assistant's turns get a loss. With `last_turn`, earlier turns are only context,
    and the loss is on the completion column or on a conversation's last assistant message."""
    max_image_side: int | None = Field(None, ge=32, le=16_384)
    """Scale each image down until no side has more pixels than this, and keep the model's processor
    from enlarging it again. That bounds its tiles and tokens. If null, the processor decides."""
    on_bad_row: OnBadRow = "fail"
    """Whether a malformed row fails the plan, or is counted and left out."""
    format: TextFormat | None = None
    """How to read a text file whose format is not detected correctly. `lines` makes each line one
    document."""
    encoding: str | None = Field(None, max_length=40)
    """The encoding of a text file that is not Unicode, such as `cp1252`."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The separator of a CSV file, if it is ambiguous."""
    sheet: str | None = Field(None, max_length=200)
    """The sheet of an xlsx file that has several."""

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        for field in ("train", "eval"):
            names = [source.name for source in self.listed(field)]
            for at, source in enumerate(self.listed(field)):
                if source.name and source.name in names[:at]:
                    problem = "Another source has this name. Give each its own."
                    raise invalid(f"{field}.{at}.name", problem)
                if field == "eval" and source.weight != 1:
                    problem = "Each held-out row is measured once. For fewer rows, set max_rows."
                    raise invalid(f"eval.{at}.weight", problem)
        return self

    def listed(self, field: str) -> list[ListedSource]:
        """Returns the sources of `train` or `eval` if it is a list, and otherwise none."""
        given = getattr(self, field)
        return given if isinstance(given, list) else []
