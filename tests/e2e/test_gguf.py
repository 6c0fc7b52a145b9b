"""A GGUF export through the service, from the command line and the dashboard, to `ollama run`."""

import os
import subprocess

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from tests.support.dashboard import browser, visit  # noqa: F401
from tests.support.llama_cpp import installed, private_ollama
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl, make_model

MEMORISE = ["--full", "--max-steps=25", "--lr=2e-2", "--batch-size=2"]


@pytest.mark.further
def test_a_job_is_exported_later_and_answers_in_ollama(tmp_path, visit):  # noqa: F811
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = make_model(tmp_path / "model", tokenizer=tokenizer, stops=["<|im_end|>"])
    rows = [row | {"completion": "blue bird"} for row in echo_rows(12)]
    (tmp_path / "rows.jsonl").write_bytes(jsonl(rows))

    with Stack(tmp_path) as stack:
        stack.start("serve")
        key = (stack.home / "admin.key").read_text().strip()
        environment = os.environ | {"TUNERY_URL": stack.url, "TUNERY_API_KEY": key}

        def tunery(*arguments):
            options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
            done = subprocess.run([*TUNERY, *map(str, arguments)], **options)
            return " ".join((done.stdout + done.stderr).split())

        train = ["train", model, "rows.jsonl", *MEMORISE, "--set=data.eval_fraction=0"]
        train += ["--set=data.system_prompt=Sing.", "--set=evaluation.general_text=false"]
        assert "tunery setup llama.cpp" in tunery(*train, "--gguf=Q8_0")
        (stack.home / "llama.cpp").symlink_to(installed())  # which needs no restart
        assert "% of the fine-tune survived" in tunery(*train)
        [job] = stack.get("/jobs")["data"]
        printed = tunery("export", job["id"], "--quantization=q4_k_m", "--to=tuned")
        assert "(Q4_K_M) ran in llama.cpp" in printed

        page = visit(stack, f"jobs/{job['id']}?tab=downloads")
        page.get_by_role("button", name="Export as GGUF").click()
        page.get_by_label("Format").select_option("Q5_K_M")
        page.get_by_role("button", name="Start the export").click()
        expect(page.get_by_text("One file for llama.cpp")).to_be_visible(timeout=200_000)
        page.get_by_role("link", name="Report").click()
        expect(page.get_by_role("heading", name="model-Q5_K_M.gguf")).to_be_visible()

    with private_ollama(tmp_path) as ollama:
        ollama.create("tuned", tmp_path / "tuned")
        assert ollama.run("run", "tuned", "Say cat dog.", timeout=200).stdout.strip() == "blue bird"
