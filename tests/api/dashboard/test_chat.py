"""The chat page. A script stands in for the models, so that a test decides when each word comes."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import press

pytestmark = pytest.mark.xdist_group("requests")

_SCRIPTED_ANSWERS = """() => {
    const real = fetch;
    window.asked = [];
    window.fetch = async (url, options) => {
        if (!url.includes("chat/completions")) return real(url, options);
        asked.push(JSON.parse(options.body));
        const start = (stream) => {
            const send = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
            window.say = (content, finish_reason) => {
                send(JSON.stringify({ choices: [{ delta: { content }, finish_reason }] }));
                if (finish_reason) send("[DONE]");
            };
            options.signal.onabort = () => stream.error(options.signal.reason);
        };
        return new Response(new ReadableStream({ start }));
    };
}"""


def send(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Waiting for the model")).to_be_visible()


def test_a_conversation_on_a_phone_outlasts_blanks_stops_and_other_models(api, visit):
    models = [
        {"id": f"job-{digit * 24}", "job_id": f"job-{digit * 24}", "kind": "job", "name": "twin"}
        for digit in "12"
    ]
    page = visit(api, "keys", refusals=["404"])
    page.set_viewport_size({"width": 375, "height": 667})
    page.evaluate(_SCRIPTED_ANSWERS)
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    page.route(
        re.compile("/v1/models/job-[12]"),
        lambda route: route.fulfill(json={"id": route.request.url.split("/")[-1]}),
    )
    page.goto(f"{api.url}/#/chat?model=job-{'0' * 24}")
    expect(page.get_by_text("That model was deleted")).to_be_visible()
    page.get_by_label("Tuned model").select_option(label="twin (job-11111111)")
    expect(page.get_by_text("That model was deleted")).to_have_count(0)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()

    send(page, "first")
    page.evaluate("say(' \\n', 'stop')")
    expect(page.get_by_text("The answer is blank")).to_be_visible()
    send(page, "second")
    assert page.evaluate("asked.at(-1).messages") == [
        {"role": "system", "content": ""},
        {"role": "user", "content": "second"},
    ]
    page.evaluate("say('line\\n'.repeat(80))")
    stop = page.get_by_role("button", name="Stop")
    page.wait_for_function("scrollY > 1000")
    page.evaluate("scrollTo(0, 600)")
    expect(stop).to_be_in_viewport(ratio=1)
    page.evaluate("say('the end')")
    expect(page.get_by_text("the end")).to_be_attached()
    assert page.evaluate("scrollY") == 600
    stop.dblclick()
    expect(page.get_by_text("Stopped.")).to_be_attached()
    page.get_by_label("Tuned model").select_option(label="twin (job-22222222)")
    expect(page.get_by_label("Tuned model")).to_have_value(models[1]["id"])
    expect(page.locator(".turn")).to_have_count(2)
    press(page, "Clear")
    expect(page.locator(".turn")).to_have_count(0)
