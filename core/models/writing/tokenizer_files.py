"""An export's tokenizer files: the base's own, with only the job's changes."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.errors import TuneryError
from core.models.config import load_tokenizer, mapped_layout
from core.models.writing.configs import Fields, edit_json
from core.spec.plan import ModelSource

ROLES = ("bos_token", "eos_token", "pad_token", "mask_token")


def write_tokenizer(
    published: PreTrainedTokenizerBase | None,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    *,
    needs_padding: bool,
) -> dict[str, str]:
    """Brings the folder's copies of the base's files up to date with the job's tokenizer.

    Returns the special tokens that the job changed, by role.
    """
    roles = {role: getattr(tokenizer, role) for role in ROLES if getattr(tokenizer, role)}
    roles = {role: text for role, text in roles.items() if text != getattr(published, role, None)}
    if published and not published.pad_token and not needs_padding:
        # Training pads with the end-of-sequence token where the tokenizer names no other.
        roles = {r: t for r, t in roles.items() if (r, t) != ("pad_token", tokenizer.eos_token)}

    has_own_files = published and (folder / "tokenizer_config.json").is_file()
    if published and has_own_files and _tokens_of(published) == _tokens_of(tokenizer):
        _edit(folder / "tokenizer_config.json", roles)
    else:
        tokenizer.save_pretrained(folder)
        added = tokenizer.get_added_vocab()
        _edit(folder / "added_tokens.json", added)
    _edit(folder / "special_tokens_map.json", roles)
    if not published or published.chat_template != tokenizer.chat_template:
        _write_template(tokenizer, folder)
    return roles


def published_tokenizer(base: ModelSource) -> PreTrainedTokenizerBase | None:
    """Returns the base's tokenizer, or None if its files cannot go into an export."""
    if mapped_layout(base):  # they name code that the export does not hold
        return None
    try:
        return load_tokenizer(base)
    except TuneryError:  # an adapter brought the job's tokenizer
        return None


def _tokens_of(tokenizer: PreTrainedTokenizerBase) -> Any:
    added = {n: (t.content, t.special) for n, t in tokenizer.added_tokens_decoder.items()}
    return tokenizer.get_vocab(), added


def _edit(path: Path, changes: Fields) -> None:
    if path.is_file():
        edit_json(path, lambda fields: fields.update(changes))


def _write_template(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Writes the chat template, and updates its copies in older files that some programs prefer."""
    for old in [folder / "chat_template.jinja", *folder.glob("additional_chat_templates/*")]:
        old.unlink(missing_ok=True)
    tokenizer.save_chat_templates(folder, {}, None, save_jinja_files=True)
    template = tokenizer.chat_template
    default = template.get("default") if isinstance(template, dict) else template

    def edit(fields: Fields) -> None:
        if "chat_template" in fields:
            fields["chat_template"] = default

    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if (folder / name).is_file():
            edit_json(folder / name, edit)
