"""Settles how a job makes prompts of its rows, where its spec leaves that to an earlier job."""

import json
import re
from collections.abc import Callable
from typing import Any

from core.data.example import Row
from core.data.mix import sources_of
from core.data.shapes import REFERENCE_ROLES, names, sample_rows
from core.data.shapes.faults import brief, listed
from core.data.shapes.sample import ColumnSample
from core.data.shapes.template import placeholders
from core.errors import TuneryError
from core.fixes import propose
from core.protocol.predictions import read_summary
from core.protocol.tasks import PlanTask
from core.spec.data import PROMPT_OPTIONS, Columns, DataSpec, PredictionsData
from core.spec.data_summary import Source
from core.spec.job import JobSpec

_REQUEST_ROLES = ("prompt", "messages", "text")
Mapping = dict[str, str]  # column names, by role


def first_rows(data: DataSpec, task: PlanTask) -> list[Row]:
    """Returns the rows that decide the shape of the job's main source of data."""
    [source, *_] = sources_of(data, "train") or sources_of(data, "eval")
    with source.blamed():
        rows = sample_rows(source.open(task, lambda _: None).rows)
        return [row for row in rows if isinstance(row, Row)]


def mapping_of(data: DataSpec) -> Mapping:
    return data.columns.model_dump(exclude_none=True) if data.columns else {}


def with_inherited_data(spec: JobSpec, task: PlanTask, note: Callable[[str], None]) -> JobSpec:
    """Returns the spec with the column mapping, prompt template and system prompt it inherits."""
    data = spec.data
    if data is None:
        return spec
    field: Source = "train" if data.train else "eval"
    if not data.listed(field) or spec.algorithm.answers_rows:
        return spec.model_copy(update={"data": _inheriting(data, spec, task, note)})
    listed, side = [], data.max_image_side
    for given, source in zip(data.listed(field), sources_of(data, field), strict=True):
        alone = source.settings.model_copy(update={field: source.location})
        with source.blamed():
            found = _inheriting(alone, spec, task, source.naming(note))
        changed = [name for name in PROMPT_OPTIONS if getattr(found, name) != getattr(alone, name)]
        listed.append(given.model_copy(update={name: getattr(found, name) for name in changed}))
        side = side or found.max_image_side
    data = data.model_copy(update={field: listed, "max_image_side": side})
    return spec.model_copy(update={"data": data})


def _inheriting(
    data: DataSpec, spec: JobSpec, task: PlanTask, note: Callable[[str], None]
) -> DataSpec:
    """Returns the settings with what they inherit, fitted to the columns of their first source."""
    if (found := _earlier_job(data, spec, task)) is None:
        return data
    job_id, earlier = found
    if any(each.reading_options().keys() & PROMPT_OPTIONS for each in earlier.listed("train")):
        note(
            f"Some sources of {job_id} had columns, a prompt template or a system prompt of their "
            "own, and those are not inherited. Give the ones that suit these rows under `data`."
        )
    changes: dict[str, Any] = {
        name: getattr(earlier, name)
        for name in ("prompt_template", "system_prompt", "max_image_side")
        if name not in data.model_fields_set
    }
    given = mapping_of(data)
    if given.get("messages") or given.get("text"):
        changes.pop("prompt_template", None)
    inherited = _not_replaced(mapping_of(earlier), data)
    merged = data.model_copy(update=changes | {"columns": Columns(**inherited | given)})

    # The new file need not have all the columns of the earlier one.
    if columns := ColumnSample(first_rows(merged, task)).columns:
        fitting = _Fitting(job_id, columns, given, note)
        if template := changes.get("prompt_template"):
            changes["prompt_template"], inherited = fitting.template(template, inherited)
        inherited = fitting.mapping(inherited)
    changes["columns"] = Columns(**inherited | given) if inherited else data.columns
    return data.model_copy(update=changes)


def _earlier_job(data: DataSpec, spec: JobSpec, task: PlanTask) -> tuple[str, DataSpec] | None:
    """Returns the id and the data settings of the job that the spec inherits from, if any."""
    parent = task.parent
    if data.inherit is False:
        return None
    if isinstance(source := data.train or data.eval, PredictionsData):
        return source.predictions, DataSpec(**read_summary(task.files[source.predictions]).data)
    if parent and parent.plan and (data.inherit or spec.algorithm.inherits_data):
        earlier = parent.plan.spec.data or parent.merged_data
        return (parent.id, earlier) if earlier else None
    return None


def _not_replaced(inherited: Mapping, data: DataSpec) -> Mapping:
    """Returns the inherited roles for which the spec has made no choice of its own."""
    if data.columns is None and "columns" in data.model_fields_set:
        return {}
    given = mapping_of(data)
    replaced = set(given)
    for group in (_REQUEST_ROLES, ("completion", "chosen", "rejected", "ranked")):
        if any(map(given.get, group)):
            replaced.update(group)
    if given.get("messages") or given.get("text") or data.prompt_template:
        replaced.update(["input", "messages", "text"])
    if data.prompt_template and "prompt" not in placeholders(data.prompt_template):
        replaced.add("prompt")
    taken = set(filter(None, given.values()))
    return {r: name for r, name in inherited.items() if r not in replaced and name not in taken}


class _Fitting:
    """Fits an earlier job's settings to the columns that the new data has."""

    def __init__(
        self, job_id: str, columns: list[str], given: Mapping, note: Callable[[str], None]
    ) -> None:
        self._job_id, self._columns, self._given, self._note = job_id, columns, given, note
        content = [column for column in columns if not names.is_bookkeeping(column)]
        self._has_conversations = any(names.fold(c) in names.SYNONYMS["messages"] for c in columns)
        is_alone = len(content) == 1 and not self._has_conversations
        self._only_column = content[0] if is_alone else None

    def template(self, template: str, inherited: Mapping) -> tuple[str, Mapping]:
        """Returns the template and the mapping. Its one column may have another name here."""
        prompt = self._given.get("prompt")
        named = {inherited.get("prompt", n) if n == "prompt" else n for n in placeholders(template)}
        missing = sorted(name for name in named if self._lacks(name))
        if len(named) == 1 and (prompt or (missing and self._only_column)):
            column = prompt or str(self._only_column)
            if not prompt:
                self._note_stand_in(column, missing[0])
            template = re.sub(
                r"\{\{|\}\}|(\{[^{}]+\})", lambda m: f"{{{column}}}" if m[1] else m[0], template
            )
            return template, {role: name for role, name in inherited.items() if role != "prompt"}
        if missing:
            raise self._refusal(missing[0], f"its prompt template ({json.dumps(template)[:200]})")
        return template, inherited

    def mapping(self, inherited: Mapping) -> Mapping:
        """Returns the roles that apply. The data may lack references, but it needs a prompt."""
        kept = {}
        for role, name in inherited.items():
            if not (name and self._lacks(name)):
                kept[role] = name
            elif role in _REQUEST_ROLES:
                kept |= self._in_place_of(role, name)
            elif role not in REFERENCE_ROLES:
                self._note(
                    f"{self._job_id} read the column {brief(name)} as `{role}`, and this data has "
                    "none. The model is asked without it."
                )
        return kept

    def _in_place_of(self, role: str, name: str) -> Mapping:
        if self._only_column:
            self._note_stand_in(self._only_column, name)
            return {"text" if role == "text" else "prompt": self._only_column}
        if self._has_conversations or any(
            names.fold(column) in names.CLEAR_PROMPTS for column in self._columns
        ):
            return {}
        raise self._refusal(name, "its prompts")

    def _lacks(self, name: str) -> bool:
        return names.find(name, self._columns) is None

    def _note_stand_in(self, column: str, name: str) -> None:
        self._note(f"{brief(column)} is read in place of {self._job_id}'s column {brief(name)}.")

    def _refusal(self, name: str, use: str) -> TuneryError:
        return TuneryError(
            f"{self._job_id} used the column {brief(name)} for {use}, and this data has only "
            f"{listed(self._columns)}. Name the prompt's column in data.columns.prompt, or give a "
            "data.prompt_template. To take nothing from that job, set "
            + propose("data.inherit", False, '"inherit": false under "data"')
            + ".",
            code="unknown_column",
            param="data.columns.prompt",
        )
