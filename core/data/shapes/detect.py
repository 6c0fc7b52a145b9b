"""Decides, once for a source, which column plays which role."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from core.data.shapes import names
from core.data.shapes.faults import brief, listed
from core.data.shapes.image_columns import CAPTIONS, image_column
from core.data.shapes.json_values import decoded
from core.data.shapes.sample import ColumnSample
from core.data.shapes.template import PromptTemplate
from core.data.shapes.turns import is_conversation, is_transcript, is_turn, parse_turns
from core.data.shapes.values import as_label
from core.errors import TuneryError, did_you_mean
from core.fixes import propose
from core.spec.data import DataSpec

_REPLY_ROLES = ("completion", "chosen", "rejected", "ranked")
_EXCLUSIVE = {
    "text": ("reasoning", *(role for role in names.SYNONYMS if role != "text")),
    "messages": ("prompt", "input"),
    "completion": ("chosen", "rejected", "ranked"),
    "ranked": ("chosen", "rejected"),
    "label": ("chosen", "rejected", "ranked"),
}


@dataclass(frozen=True)
class RowLayout:
    shape: str
    columns: dict[str, str]  # the column for each role
    optional: dict[str, tuple[str, ...]]  # column names for the roles that only later rows may have
    encoded: frozenset[str]  # roles whose cells hold messages written as JSON
    template: PromptTemplate | None
    has_plain_prompt: bool  # the prompt column holds text, and not messages


def detect(
    sample: ColumnSample, data: DataSpec, takes_pairs: bool, takes_images: bool = True
) -> RowLayout:
    """Works out from the first rows which column has which role, and the rows' shape."""
    roles = _Roles(sample, data, takes_images)
    if "text" not in roles.columns:
        _find_replies(roles)
        _find_responses_request(roles)
        _find_request(roles)
        if takes_pairs or roles.has("rejected"):
            _find_implied_pair(roles)
        _find_caption(roles)
    if not roles.columns and not roles.template:
        roles.claim("text")
    _check_complete(roles, data)
    optional = _optional_roles(roles, data)
    for role, synonyms in optional.items():
        roles.claim(role, synonyms)
    return RowLayout(
        _shape(roles), roles.columns, optional, _encoded(roles), roles.template, _is_plain(roles)
    )


class _Roles:
    """The roles assigned to columns so far, starting from `data.columns`."""

    def __init__(self, sample: ColumnSample, data: DataSpec, takes_images: bool) -> None:
        mapping = data.columns.model_dump(exclude_none=True) if data.columns else {}
        self.sample = sample
        self.mapped = frozenset(mapping)  # an empty name switches a role off
        self.columns = {r: _mapped_column(r, name, sample) for r, name in mapping.items() if name}
        _check_compatible(self.columns, data)
        # A mapping that leaves the images out gives text-only jobs the text, with a warning.
        if "images" not in mapping and not self.has("text"):
            taken = list(self.columns.values())
            if column := image_column(
                sample, taken, by_values=takes_images, by_name=data.columns is None
            ):
                self.columns["images"] = column
        self.template = None
        if data.prompt_template is not None:
            prompt = self.columns.pop("prompt", None)
            self.template = PromptTemplate(
                data.prompt_template, sample.columns, prompt, self.has("images")
            )

    def has(self, *roles: str) -> bool:
        return any(role in self.columns for role in roles)

    def candidates(self, role: str, synonyms: tuple[str, ...] = ()) -> list[str]:
        if role in self.mapped or role in self.columns:
            return []
        taken = [*self.columns.values(), *(self.template.columns if self.template else ())]
        return self.sample.named(synonyms or names.SYNONYMS[role], taken)

    def filled(self, role: str) -> bool:
        return any(self.sample.values(column) for column in self.candidates(role))

    def claim(self, role: str, synonyms: tuple[str, ...] = ()) -> None:
        if candidates := self.candidates(role, synonyms):
            self.columns[role] = candidates[0]

    def claim_if(
        self, role: str, test: Callable[[Any], bool], synonyms: tuple[str, ...] = ()
    ) -> None:
        """Gives the role to the first candidate whose values mostly pass the test."""
        for column in self.candidates(role, synonyms):
            if self.sample.mostly(column, test):
                self.columns.setdefault(role, column)


def _mapped_column(role: str, name: str, sample: ColumnSample) -> str:
    column = names.find(name, sample.columns)
    if column is None:
        raise TuneryError(
            f"The data has no column {brief(name)}.{did_you_mean(name, sample.columns)} "
            f"Columns found: {listed(sample.columns)}.",
            code="unknown_column",
            param=f"data.columns.{role}",
        )
    return column


def _check_compatible(columns: dict[str, str], data: DataSpec) -> None:
    clashes = [(a, b) for a in columns for b in _EXCLUSIVE.get(a, ()) if b in columns]
    clashes = [(f"data.columns.{a}", f"data.columns.{b}") for a, b in clashes]
    if data.prompt_template is not None:
        built = [role for role in ("text", "messages", "input") if role in columns]
        clashes += [(f"data.columns.{role}", "data.prompt_template") for role in built]
    if clashes:
        message = "{} and {} cannot be used together. Remove one.".format(*clashes[0])
        raise TuneryError(message, code="conflicting_columns", param="data.columns")
    used = list(columns.values())
    if twice := next((column for column in used if used.count(column) > 1), None):
        message = f"The column {brief(twice)} is given two roles. Give each role its own column."
        raise TuneryError(message, code="conflicting_columns", param="data.columns")


def _find_replies(roles: _Roles) -> None:
    if roles.has("completion", "ranked"):
        return
    is_pair = roles.filled("chosen") and roles.filled("rejected") and not roles.has("label")
    if is_pair or roles.has("chosen", "rejected"):
        roles.claim("chosen")
        roles.claim("rejected")
    elif roles.filled("ranked") and not roles.has("label"):
        roles.claim("ranked")
    else:
        roles.claim("completion")
    if not roles.has("label", *_REPLY_ROLES):
        roles.claim_if("ranked", _is_scored, names.RANKED_IF_SCORED)


def _is_scored(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return len(items) > 1 and all(isinstance(i, dict) and {"score", "rank"} & set(i) for i in items)


def _find_responses_request(roles: _Roles) -> None:
    """Detects OpenAI's Responses format: `input` is the prompt and `instructions` the system."""
    sample, reply = roles.sample, roles.columns.get("completion")
    inputs = sample.named(("input",), [])
    has_another_request = any(map(sample.values, sample.named(names.CLEAR_PROMPTS, [])))
    if not inputs or has_another_request or roles.template or roles.filled("messages"):
        return
    is_response = reply is not None and (
        sample.mostly(reply, _holds_typed_items)
        or all(sample.mostly(column, _spells_messages) for column in (inputs[0], reply))
    )
    if (is_response or sample.mostly(inputs[0], is_conversation)) and not roles.has("messages"):
        roles.claim("prompt", ("input",))
        if roles.columns.get("prompt") == inputs[0] and not roles.filled("system"):
            roles.claim("system", ("instructions",))


def _holds_typed_items(value: Any) -> bool:
    return is_conversation(value) and "type" in value[0]


def _find_implied_pair(roles: _Roles) -> None:
    """Detects ms-swift's pairs, which name only the rejected completion.

    The row's own completion is then the chosen one.
    """
    if roles.has("chosen", "ranked", "label") or "chosen" in roles.mapped:
        return
    if not roles.has("completion", "messages", "rejected"):
        return
    # A column that is called just `rejected` may be a flag on the row, and not a completion.
    roles.claim_if("rejected", lambda value: as_label(value) is None)
    roles.claim_if("rejected", lambda _: True, names.SYNONYMS["rejected"][1:])
    if roles.has("rejected") and not _has_whole_conversations(roles):
        roles.claim("completion")
    if roles.has("rejected") and roles.has("completion"):
        roles.columns["chosen"] = roles.columns.pop("completion")


def _has_whole_conversations(roles: _Roles) -> bool:
    return roles.has("messages") and roles.sample.mostly(roles.columns["messages"], _ends_in_reply)


def _find_request(roles: _Roles) -> None:
    if not roles.template and not roles.has("prompt", "input"):
        roles.claim_if("messages", _is_structured)
    if not roles.template and not roles.has("messages"):
        roles.claim("prompt")
        if roles.has(*_REPLY_ROLES):
            roles.claim("prompt", names.PROMPTS_BESIDE_A_REPLY)
    whole = _has_whole_conversations(roles)
    if whole and "completion" not in roles.mapped:
        roles.columns.pop("completion", None)
    if roles.has("completion") or (whole and not roles.has(*_REPLY_ROLES)):
        roles.claim_if("label", lambda value: as_label(value) is not None)


def _find_caption(roles: _Roles) -> None:
    """Takes a column such as `caption` as the completion, in a table of images without prompts."""
    if roles.has("images") and not roles.has("messages", "prompt", *_REPLY_ROLES):
        candidates = roles.candidates("completion", CAPTIONS)
        if len(candidates) == 1:
            roles.claim("completion", CAPTIONS)


def _is_only_images(roles: _Roles) -> bool:
    """Whether each prompt is the row's images alone. It is unclear beside unknown columns."""
    free = [c for c in roles.sample.columns if c not in roles.columns.values()]
    completion = names.fold(roles.columns.get("completion", ""))
    is_caption = completion in CAPTIONS or not roles.mapped.isdisjoint(_REPLY_ROLES)
    return roles.has("images") and (is_caption or all(map(names.is_bookkeeping, free)))


def _is_structured(value: Any) -> bool:
    if isinstance(value, str):
        return is_transcript(value) or value.lstrip().startswith(("[{", "[\n", "[ ", '["'))
    return isinstance(value, list | dict)


def _ends_in_reply(value: Any) -> bool:
    return [message["role"] for message in parse_turns(value, "")[-1:]] == ["assistant"]


def _spells_messages(value: Any) -> bool:
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return False
    structure = decoded(value, "")
    wrapped = structure.get("messages") if isinstance(structure, dict) else None
    return is_conversation(structure) or is_turn(structure) or is_conversation(wrapped)


def _holds_its_prompt(value: Any) -> bool:
    return is_transcript(value) or is_conversation(value) or _spells_messages(value)


def _check_complete(roles: _Roles, data: DataSpec) -> None:
    has_request = roles.template is not None or roles.has("messages", "prompt", "text")
    has_request = has_request or _is_only_images(roles)
    if roles.has("chosen") and not has_request:
        has_request = roles.sample.mostly(roles.columns["chosen"], _holds_its_prompt)
    lacks_reply = roles.has("label") and not roles.has("completion", "messages")
    has_chosen = roles.has("chosen") or (roles.has("rejected") and roles.has("messages"))
    if not has_request or lacks_reply or has_chosen != roles.has("rejected"):
        raise _undetected(roles)
    if roles.has("reasoning") and roles.has("rejected", "ranked"):
        raise TuneryError(
            "Each row has several replies, so one column cannot hold their reasoning. Remove "
            "data.columns.reasoning, and write each reply as a message with `reasoning_content`.",
            code="conflicting_columns",
            param="data.columns.reasoning",
        )
    for setting, is_set, lacking in (
        ("data.system_prompt", data.system_prompt, "system message"),
        ("data.train_on", data.train_on != "all_turns", "turns"),
    ):
        if is_set and roles.has("text"):
            raise TuneryError(
                f"The rows are plain documents, which have no {lacking}. Remove {setting}, or "
                "name a prompt and a completion in data.columns. "
                f"Columns found: {listed(roles.sample.columns)}.",
                code="conflicting_columns",
                param=setting,
            )


def _undetected(roles: _Roles) -> TuneryError:
    sample = roles.sample
    mapping = dict(roles.columns)
    free = [c for c in sample.columns if c not in mapping.values() and not names.is_bookkeeping(c)]
    missing = list(_missing_roles(roles, free))
    is_complete = len(missing) <= len(free)
    for role in missing:
        mapping[role] = free.pop(0) if free else f"<the {role} column>"
    example = propose("data.columns", mapping)
    if not is_complete:  # A mapping with a placeholder in it cannot be applied as a fix.
        example.fixes = ()
    return TuneryError(
        (
            "Cannot tell which column plays which role. Columns found: "
            f"{listed(sample.columns)}. Add a mapping to `data`, such as "
            + example
            + ". If those names are data, add a "
            "header row above them, or set "
            + propose("data.format", "text", "data.format to text")
            + "."
        ),
        code="unknown_shape",
        param="data.columns",
    )


def _missing_roles(roles: _Roles, free: list[str]) -> list[str]:
    """Returns the likeliest roles for the free columns, and sorts `free` into the same order."""
    chats = [column for column in free if roles.sample.mostly(column, is_conversation)]
    free.sort(key=lambda column: column not in chats)
    if not roles.columns and (chats or len(free) == 1):
        return ["messages" if chats else "text"]
    is_caption = roles.has("images") and len(free) == 1 and not roles.has(*_REPLY_ROLES)
    request = [] if roles.template or roles.has("messages", "prompt") or is_caption else ["prompt"]
    replies = ["chosen", "rejected"] if roles.has("chosen", "rejected") else ["completion"]
    return request + [role for role in replies if not roles.has(role, "ranked")]


def _optional_roles(roles: _Roles, data: DataSpec) -> dict[str, tuple[str, ...]]:
    if roles.has("text"):
        return {}
    wanted = ["system", "tools", "history"]
    if _is_plain(roles):
        wanted.append("input")
    if data.columns is None:
        wanted.append("images")
    return {role: names.SYNONYMS[role] for role in wanted if role not in roles.mapped}


def _is_plain(roles: _Roles) -> bool:
    """Whether there is a prompt column, and it holds text and not messages."""
    return roles.has("prompt") and roles.sample.mostly(
        roles.columns["prompt"], lambda v: isinstance(v, str) and not _holds_its_prompt(v)
    )


def _encoded(roles: _Roles) -> frozenset[str]:
    spelled = {r for r, c in roles.columns.items() if roles.sample.mostly(c, _spells_messages)}
    # After a plain-text prompt, a completion that looks like JSON messages is the literal text that
    # the model should write, so it is not decoded.
    has_plain_request = roles.template or (roles.has("prompt") and "prompt" not in spelled)
    return frozenset(spelled - ({"input", "completion"} if has_plain_request else {"input"}))


def _shape(roles: _Roles) -> str:
    shapes = {"text": "text", "rejected": "preference", "ranked": "ranking", "label": "labelled"}
    if shape := next((shapes[role] for role in shapes if roles.has(role)), None):
        return shape
    if roles.has("messages"):
        return (
            "sharegpt" if roles.sample.mostly(roles.columns["messages"], _has_from) else "messages"
        )
    if not roles.has("completion"):
        return "prompt"
    is_alpaca = names.fold(roles.columns.get("prompt", "")) == "instruction"
    return "alpaca" if is_alpaca else "prompt_completion"


def _has_from(value: Any) -> bool:
    turns = decoded(value, "")
    return is_conversation(turns) and "from" in turns[0]
