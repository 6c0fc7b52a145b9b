"""Images through the command line and the dashboard."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import press
from tests.support.dashboard import browser, visit  # noqa: F401
from tests.support.images import colour_folder, drawn, saved
from tests.support.stack import TUNERY

pytestmark = pytest.mark.further


def tunery(stack, *arguments):
    command = [*TUNERY, *map(str, arguments)]
    done = subprocess.run(
        command, env=stack.environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, (done.stdout, done.stderr)
    return done.stdout


def is_red(image):
    expect(image).to_have_js_property("width", 64)
    pixel = image.evaluate("canvas => [...canvas.getContext('2d').getImageData(8, 8, 1, 1).data]")
    return pixel == pytest.approx([255, 0, 0, 255], abs=16)


def test_a_folder_is_trained_on_and_the_model_is_shown_images(embedded, published, visit, tmp_path):  # noqa: F811
    table, model = colour_folder(tmp_path / "colours"), published("qwen3.5")
    assert "[image, 64 x 48, 4 tokens]" in tunery(embedded, "plan", model, table)
    settings = ["--max-steps", "1", "--set", "data.max_image_side=64", "--set", "exports=[adapter]"]
    job_id = tunery(embedded, "train", model, table.parent, *settings, "--detach").strip()
    embedded.succeed(job_id)

    # A photo of several megabytes is scaled down as the job's images were.
    photo = tmp_path / "photo.bmp"
    photo.write_bytes(saved(drawn("red", (1024, 768)), "BMP"))
    tokens = [
        json.loads(tunery(embedded, "chat", job_id, "Which?", "--max-tokens=1", "--json", *more))[
            "usage"
        ]["prompt_tokens"]
        for more in ([], ["--image", photo])
    ]
    assert tokens[1] - tokens[0] == 4 + 2  # with the tokens that open and close an image

    page = visit(embedded, f"jobs/{job_id}?tab=plan")
    assert is_red(page.get_by_role("img", name="64 x 48").first)
    page.goto(f"{embedded.url}/#/chat?model={job_id}")
    page.get_by_label("Most tokens").fill("2")
    page.locator("input[type=file]").set_input_files(table.parent / "images/red.png")
    expect(page.get_by_role("button", name="Remove red.png")).to_be_visible()
    with page.expect_response("**/chat/completions") as answer:
        press(page, "Send")
    assert answer.value.ok
    assert answer.value.request.post_data_json["messages"][-1]["content"][0]["type"] == "image_url"
    assert is_red(page.get_by_role("log").get_by_role("img", name="red.png"))
    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false", timeout=60_000)
    expect(page.get_by_role("alert")).to_have_count(0)
