"""llama.cpp and Ollama, for the tests of GGUF exports."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import httpx
import pytest
from tokenizers import Tokenizer

from core.export.llama_cpp.programs import LlamaCpp
from tests.support.families.configs import VOCABULARY
from tests.support.servers import free_port, missing, wait_for

FOLDER = Path(os.environ.get("TUNERY_LLAMA_CPP") or Path(sys.prefix) / "llama.cpp")


def installed():
    if LlamaCpp(FOLDER).missing():
        missing(f"llama.cpp (TUNERY_LLAMA_CPP={FOLDER} tunery setup llama.cpp)")
    return FOLDER


def with_llama_cpp(rig):
    rig.access.llama_cpp = installed()
    return rig


def know_tiny_tokenizers(monkeypatch):
    """Has the converter take the tiny models' tokenizers for the byte-level ones that they are.

    It knows a tokenizer by a hash of its ids, and so knows only published ones.
    """
    for folder in (installed(), installed() / "gguf-py"):
        monkeypatch.syspath_prepend(folder)
    base, gemma = import_module("conversion.base").TextModel, import_module("conversion.gemma")

    def splitting_rule(_, tokenizer):
        return "qwen2" if type(tokenizer).__name__.startswith("Qwen") else "gpt-2"

    monkeypatch.setattr(base, "get_vocab_base_pre", splitting_rule)
    for model in (gemma.Gemma3Model, gemma.Gemma4Model):
        monkeypatch.setattr(model, "set_vocab", base._set_vocab_gpt2)


def with_every_row_named(model, folder):
    """Copies a tiny model, with a token for each row of its embedding, as Gemma's tokenizer has."""
    shutil.copytree(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    unnamed = range(tokenizer.get_vocab_size(), VOCABULARY)
    tokenizer.add_special_tokens([f"<unused{number}>" for number in unnamed])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Ollama:
    def __init__(self, program, home):
        self.program, self.host = program, f"127.0.0.1:{free_port()}"
        settings = {"HOME": str(home), "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1"}
        self.environment = os.environ | settings

    def run(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        options |= {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, env=self.environment, **options)

    def create(self, name, folder):
        created = self.run("create", name, "--file", "Modelfile", cwd=folder)
        assert created.returncode == 0, created.stderr[-500:]

    def post(self, path, **body):
        response = httpx.post(f"http://{self.host}/api/{path}", json=body, timeout=280)
        assert response.is_success, response.text
        return response.json()

    def chat(self, name, messages, **more):
        options = {"num_thread": 1, "num_ctx": 2048} | more.pop("options", {})
        return self.post(
            "chat", model=name, messages=messages, stream=False, options=options, **more
        )

    def prompt(self, name, messages, **more):
        """Returns the text that Ollama would give the model."""
        answer = self.chat(name, messages, _debug_render_only=True, **more)
        return answer["_debug_info"]["rendered_template"]


@contextmanager
def private_ollama(home):
    ollama = Ollama(shutil.which("ollama") or pytest.skip("ollama is not installed"), home)
    with (home / "log").open("wb") as log:
        command = [ollama.program, "serve"]
        server = subprocess.Popen(command, env=ollama.environment, stdout=log, stderr=log)
    try:
        wait_for(lambda: ollama.run("list").returncode == 0, "Ollama")
        yield ollama
    finally:
        server.terminate()
        server.wait()


def rewrite(file, name, value):
    """Changes one setting of a GGUF file in place, with llama.cpp's own reader."""
    field = import_module("gguf").GGUFReader(file, "r+").fields[name]
    field.parts[field.data[0]][:] = list(value) if isinstance(value, bytes) else value


def setting(file, name):
    return import_module("gguf").GGUFReader(file).fields[name].contents()
