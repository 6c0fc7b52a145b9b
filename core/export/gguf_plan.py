"""Refuses a GGUF export that llama.cpp could not write or run, before the job trains."""

import json
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedTokenizerBase

from core.errors import TuneryError, unsupported
from core.export.llama_cpp.comparing import token_faults
from core.export.llama_cpp.converter import ConversionFailed, convert, link_model
from core.export.llama_cpp.programs import NEWER_VERSION, LlamaCpp, ProgramFailed
from core.fixes import propose
from core.models.writing.configs import Fields, edit_json
from core.models.writing.tokenizer_files import published_tokenizer, write_tokenizer
from core.models.writing.whole_model import copied_files
from core.protocol.tasks import Access
from core.spec.plan import Head, Plan


def check_start(head: Head, access: Access) -> None:
    """Makes the checks that need no data."""
    if head != "tokens":
        raise unsupported(
            "exports",
            "A GGUF export is for a model that writes text token by token, and this job's model "
            "does not. Set " + propose("exports", ["merged"]) + ".",
        )
    LlamaCpp.find(access.llama_cpp)


def try_out(plan: Plan, tokenizer: PreTrainedTokenizerBase, access: Access) -> None:
    """Converts the model without its weights, and has llama.cpp tokenise the first rows with it."""
    llama_cpp, base = LlamaCpp.find(access.llama_cpp), plan.start.base
    with TemporaryDirectory(prefix="gguf-") as scratch:
        model, linked, file = (Path(scratch) / name for name in ("model", "linked", "vocab.gguf"))
        _write_without_weights(plan, tokenizer, model)
        link_model(model, linked, tokenizer.chat_template, remote_code=base.remote_code)
        try:
            convert(llama_cpp, linked, file, "--vocab-only", "--outtype=f16")
            if plan.training_sample.has_images:
                convert(llama_cpp, linked, file.with_stem("mmproj"), "--mmproj", "--outtype=f16")
            encode = partial(_encode, llama_cpp, file)
            encode("a")  # Loading the file shows that the programs know the architecture too.
            for fault in token_faults(tokenizer, plan.training_sample.rows, encode):
                raise _refusal(plan, llama_cpp, fault)
        except ConversionFailed as error:
            problem = f"cannot convert this architecture or its tokenizer ({error})"
            raise _refusal(plan, llama_cpp, problem) from error
        except ProgramFailed as error:
            problem = f"cannot load this architecture or its tokenizer ({error})"
            raise _refusal(plan, llama_cpp, problem) from error


def _write_without_weights(plan: Plan, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    def grow_vocabulary(config: Fields) -> None:
        config.get("text_config", config)["vocab_size"] = plan.vocabulary.embedding_rows

    folder.mkdir()
    for path in copied_files(plan.start.base, "tokens"):
        shutil.copyfile(path, folder / path.name)
    write_tokenizer(published_tokenizer(plan.start.base), tokenizer, folder, needs_padding=False)
    edit_json(folder / "config.json", grow_vocabulary)


def _encode(llama_cpp: LlamaCpp, file: Path, text: str) -> list[int]:
    options = ["--model", str(file), "--stdin", "--ids", "--no-bos", "--no-escape"]
    printed = llama_cpp.run("llama-tokenize", *options, given=text.encode()).stdout
    ids: list[int] = json.loads(printed)
    return ids


def _refusal(plan: Plan, llama_cpp: LlamaCpp, problem: str) -> TuneryError:
    others = [name for name in plan.spec.exports or [] if name != "gguf"] or ["merged"]
    return TuneryError(
        f"{plan.start.base.name} cannot be exported as GGUF. llama.cpp ({llama_cpp.version()}) "
        f"{problem}. Set " + propose("exports", others) + f", or {NEWER_VERSION}.",
        code="unsupported_model",
        param="exports",
    )
