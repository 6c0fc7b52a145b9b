"""The dashboard, used in a browser as a person would."""

import csv
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.support.api_requests import SAMPLE
from tests.support.browser import MARKUP, drop, field, prefixing_proxy, press
from tests.support.metrics import job_with_steps, train
from tests.support.tiny import echo_rows, jsonl

on_the_api = pytest.mark.xdist_group("requests")


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.path()


def csv_rows(page):
    with downloaded(page, "CSV").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def legend(page, chart="Loss"):
    return page.get_by_role("figure", name=chart, exact=True).get_by_role("listitem")


def assert_fits(page):
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator(".loading")).to_have_count(0)
    too_wide = """[...document.querySelectorAll("main *")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth)
        .map((each) => each.outerHTML.slice(0, 150)).join("\\n")"""
    fits = page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert fits, f"{page.url}\n{page.evaluate(too_wide)}"


def test_from_a_dropped_file_to_a_model_that_answers(embedded, visit, tiny):
    page = visit(embedded, "new")
    field(page, "model").fill(str(tiny()))
    field(page, "name").fill(MARKUP)
    field(page, "training.learning_rate").press_sequentially("4e-3")
    field(page, "training.epochs").fill("2")
    drop(page, "echo.jsonl", jsonl([{"prompt": MARKUP, "completion": "blue"}, *echo_rows(60)]))
    plan = page.get_by_role("region", name="Plan")
    expect(plan.locator(".preview").first).to_contain_text(MARKUP)
    expect(plan.locator(".preview mark").first).to_have_text("blue<|end|>")
    expect(plan.get_by_role("progressbar", name="Memory on")).to_be_visible()
    assert "61 of 61" in plan.inner_text()

    press(page, "Submit")
    expect(page.locator("h1")).to_have_text(MARKUP)
    job = embedded.succeed(page.url.split("/")[-1])
    assert set(job["submitted_spec"]) == {"model", "name", "data", "training"}
    assert job["submitted_spec"]["training"] == {"epochs": 2, "learning_rate": 4e-3}
    steps, report = job["plan"]["steps"], embedded.get(f"/jobs/{job['id']}/report")
    expect(legend(page)).to_have_text([re.compile(f"at {steps}$")] * 2)
    shown = float(legend(page).last.locator("b").inner_text())
    assert shown == pytest.approx(report["held_out"]["after"], rel=1e-3)
    rows = csv_rows(page)
    assert [int(row["step"]) for row in rows] == list(range(steps + 1))
    assert float(rows[0]["eval_loss"]) == pytest.approx(report["held_out"]["before"], rel=1e-3)

    press(page, "Report", "link")
    expect(page.get_by_role("row", name="Held-out loss")).to_contain_text(f"{shown:g}")
    expect(page.locator(".answer.tuned")).to_have_count(len(report["answers"]))
    press(page, "Events", "link")
    expect(page.locator(".events")).to_contain_text("The exports passed their checks")
    press(page, "Log", "link")
    expect(page.get_by_role("group", name="Log")).to_contain_text("train ---")
    press(page, "Checkpoints", "link")
    press(page, "Tag")
    press(page, "Save")
    expect(page.get_by_role("row", name=f"Step {steps}")).to_contain_text("keep")
    press(page, "Downloads", "link")
    with tarfile.open(downloaded(page, re.compile("^Download adapter"))) as tar:
        weights = embedded.artifact_path(job["id"], "adapter") / "adapter_model.safetensors"
        assert tar.extractfile(f"adapter/{weights.name}").read() == weights.read_bytes()

    page.get_by_role("main").get_by_role("link", name="Chat").click()
    page.get_by_label("Most tokens").fill("6")
    page.get_by_label("Message").fill("Say red cat.")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Clear")).to_be_visible()
    for side, model in (("base", str(tiny())), ("tuned", job["id"])):
        asked = {"model": model, "messages": [{"role": "user", "content": "Say red cat."}]}
        whole = embedded.post("/chat/completions", json=asked | {"temperature": 0, "max_tokens": 6})
        said = page.locator(f".answer.{side} > .verbatim").text_content()
        assert said == whole["choices"][0]["message"]["content"]

    page.set_viewport_size({"width": 375, "height": 700})
    assert_fits(page)
    tabs = ["curves", "report", "downloads", "checkpoints", "events", "log", "plan", "spec"]
    routes = [f"jobs/{job['id']}?tab={tab}" for tab in tabs]
    for route in [
        *routes,
        f"compare?jobs={job['id']}",
        "",
        "jobs",
        "new",
        "files",
        "keys",
        "users",
    ]:
        page.goto(f"{embedded.url}/#/{route}")
        assert_fits(page)


@on_the_api
def test_jobs_are_compared_and_their_names_stay_text_in_csv(api, visit):
    user = api.as_new_user("comparer")
    for name, seed in ((MARKUP, 1), ("plain", 2)):
        given = {"name": name, "metadata": {"sweep": "a&b"}, "training": {"seed": seed}}
        job_with_steps(user, [-1.5, seed], **given)
    page = visit(user, "jobs")
    assert [row["name"] for row in csv_rows(page)] == ["plain", f"'{MARKUP}"]
    for name in (MARKUP, "plain"):
        page.get_by_label(f"Select {name}").check()
    press(page, "Compare 2", "link")
    expect(legend(page).locator("b")).to_have_text(["1", "2"])
    page.goto(f"{api.url}/#/compare?sweep=a%26b")
    expect(page.get_by_text("Sweep a&b")).to_be_visible()
    expect(legend(page).locator(".label")).to_have_text([MARKUP, "plain"])
    differences = page.get_by_role("group", name="Settings").locator("tbody tr > *")
    expect(differences).to_have_text(["training.seed", "1", "2"])
    first, *others = csv_rows(page)
    assert (first["name"], first["loss"], len(others)) == (f"'{MARKUP}", "-1.5", 3)


@on_the_api
def test_the_menu_that_adds_a_job_keeps_its_title_when_none_is_left(api, visit):
    user = api.as_new_user("adder")
    first, second = (job_with_steps(user, [1.0, loss]) for loss in (2.0, 3.0))
    page = visit(user, f"compare?jobs={first}")
    menu = page.get_by_label("Add a job")
    menu.select_option(second)
    expect(legend(page).locator("b")).to_have_text(["2", "3"])
    assert menu.locator("option:checked").all_text_contents() == ["Add a job…"]


@on_the_api
def test_a_long_curve_grows_by_its_end_and_follows_a_rewind(api, visit):
    job_id = job_with_steps(api, [1.0] * 2999 + [3.0])
    page = visit(api, f"jobs/{job_id}")
    expect(legend(page)).to_have_text("Training1.5at 3,000")  # the mean of four steps
    with page.expect_request(re.compile("/curves")) as asked:
        train(api, job_id, [2.0, 4.0], after=3000)
    assert "after=2996&width=4" in asked.value.url
    expect(legend(page)).to_have_text("Training3at 3,002")
    page.get_by_role("img", name="Loss by step").press("ArrowLeft")
    expect(legend(page)).to_have_text("Training1.5at 3,000")
    page.keyboard.press("Tab")

    train(api, job_id, [7.0] * 1004, after=2000, is_resumed=True)
    expect(legend(page)).to_have_text("Training7at 3,004")
    for _ in range(5):
        page.get_by_role("img", name="Loss by step").press("ArrowLeft")
    expect(legend(page)).to_have_text("Training7at 2,984")
    page.get_by_label("To step").fill("10")
    page.keyboard.press("Enter")
    expect(legend(page)).to_have_text("Training1at 10")


@on_the_api
@pytest.mark.slow
def test_an_admin_adds_a_user_whose_session_outlasts_an_outage_and_ends_with_the_key(api, visit):
    admin = visit(api, "users")
    press(admin, "Add a user")
    admin.get_by_label("Name").fill("newcomer")
    admin.get_by_label("Stored (GiB)").fill("1.5")
    press(admin, "Add, and make a key")
    user = api.with_key(admin.get_by_role("group", name="The key").text_content())
    assert user.get("/users/me")["limits"]["max_stored_bytes"] == 1.5 * 2**30
    press(admin, "Close")

    user.submit(SAMPLE | {"name": "mine"})
    page = visit(user, "jobs", refusals=["401", "ERR_INTERNET_DISCONNECTED"])
    page.get_by_label("Select mine").check()
    expect(page.get_by_role("link", name="Users")).to_have_count(0)
    for is_offline in (True, False):
        page.context.set_offline(is_offline)
        expect(page.get_by_text("The service does not answer")).to_have_count(int(is_offline))
    expect(page.get_by_label("Select mine")).to_be_checked()
    expect(page.get_by_label("Select mine")).to_be_focused()

    press(page, "Keys", "link")
    press(page, "Revoke default")
    press(page, "Revoke")
    expect(page.get_by_text("Your key is no longer valid.")).to_be_visible()
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


@on_the_api
@pytest.mark.slow
def test_it_works_on_plain_http_behind_a_path_prefix(api, visit):
    user = api.as_new_user("proxied")
    with prefixing_proxy(api, "/tools/tunery") as url:
        page = visit(user, "files", url=url)
        assert not page.evaluate("isSecureContext")
        drop(page, "<b>rows.jsonl", b"some rows")
        assert downloaded(page, "Download <b>rows.jsonl").read_bytes() == b"some rows"
        press(page, "Train", "link")
        press(page, "Copy as curl")
        expect(page.get_by_role("heading", name="Copied as curl")).to_be_visible()
        press(page, "Close")
        field(page, "chat_template").evaluate("field => field.closest('details').open = true")
        field(page, "chat_template").press("Control+V")
        expect(field(page, "chat_template")).to_have_value(re.compile(f"^curl '{url}/v1/jobs'"))


@on_the_api
@pytest.mark.slow
def test_a_hidden_tab_asks_for_nothing_and_catches_up(api, visit):
    job_id = job_with_steps(api, [1.0])
    page = visit(api, f"jobs/{job_id}")
    page.clock.install()
    page.reload()
    expect(legend(page)).to_have_text("Training1at 1")
    hide = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(hide, True)
    page.clock.run_for(1000)
    page.evaluate("calls = 0; real = fetch; fetch = (...given) => (calls++, real(...given)); null")
    train(api, job_id, [2.0], after=1)
    page.clock.run_for(120_000)
    assert page.evaluate("calls") == 0
    page.evaluate(hide, False)
    expect(legend(page)).to_have_text("Training2at 2")
    assert page.evaluate("calls") > 0


@pytest.mark.slow
def test_an_rl_job_shows_its_rewards_and_samples(embedded, visit, spec):
    algorithm = {"name": "grpo", "group_size": 4, "max_new_tokens": 6}
    algorithm["graders"] = [{"type": "similarity", "name": "<i>near"}]
    job_id = embedded.submit(spec(embedded, algorithm=algorithm, training={"max_steps": 2}))
    embedded.post(f"/jobs/{job_id}/pause")
    page = visit(embedded, f"jobs/{job_id}?tab=samples")
    expect(page.get_by_text("This step has not been trained")).to_be_visible()
    press(page, "Resume")
    embedded.succeed(job_id)
    expect(page.locator(".answer")).to_have_count(4)
    press(page, "Curves", "link")
    expect(legend(page, "Reward/<i>near").locator(".label")).to_have_text(["Training", "Held out"])
    press(page, "Samples", "link")
    for step, key in ((2, "End"), (1, "Home")):
        page.get_by_role("slider", name="Step").press(key)
        expect(page.get_by_role("heading", name=f"Step {step} of 2")).to_be_visible()
        samples = embedded.get(f"/jobs/{job_id}/samples", step=step)["data"]
        expect(page.locator(".answer")).to_have_count(len(samples))
        shown = page.locator(".answer > .verbatim").all_text_contents()
        assert sorted(shown) == sorted(sample["completion"] for sample in samples)


@on_the_api
@pytest.mark.slow
def test_a_job_links_to_its_trackers_and_tells_of_one_that_fails(api, visit):
    job = api.get(f"/jobs/{api.submit(SAMPLE)}")
    job["trackers"] = [
        {"type": "wandb", "status": "sending", "url": f"{api.url}/run", "error": None},
        {"type": "mlflow", "status": "retrying", "url": "javascript:void 0", "error": MARKUP},
    ]
    page = visit(api)
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=job))
    page.goto(f"{api.url}/#/jobs/{job['id']}")
    expect(page.get_by_role("link", name="in W&B")).to_have_attribute("href", f"{api.url}/run")
    expect(page.get_by_role("link", name="in MLflow")).to_have_count(0)
    expect(page.get_by_text("Sending to MLflow")).to_contain_text(f"tried again: {MARKUP}")


@on_the_api
@pytest.mark.slow
def test_a_service_that_hangs_is_told_of_until_it_answers(api, visit):
    page, held = visit(api, "keys"), []
    page.clock.install()
    page.reload()
    expect(page.get_by_role("table", name="Keys")).to_be_visible()
    page.route("**/v1/**", lambda route: held.append(route))
    with page.expect_request(re.compile("/v1/files")):
        press(page, "Files", "link")
    page.clock.run_for(16_000)
    expect(page.get_by_text("The service does not answer")).to_be_visible()
    held[0].continue_()
    expect(page.get_by_text("The service does not answer")).to_have_count(0)
    page.unroute_all(behavior="ignoreErrors")


@on_the_api
def test_the_queue_says_what_waits_and_why_to_those_who_may_know(api, visit):
    owner, other = api.as_new_user("waiter"), api.as_new_user("onlooker")
    job_id = owner.submit(SAMPLE | {"name": MARKUP, "model": "my/secret", "algorithm": "dpo"})
    rows = []
    for user in (owner, other):
        page = visit(user, "keys")
        # Other tests' jobs may fill the first page.
        entries = [e for e in user.get("/queue", limit=1000)["data"] if e["id"] == job_id]
        page.route(
            "**/v1/queue*", lambda route, _, data=entries: route.fulfill(json={"data": data})
        )
        press(page, "Queue", "link")
        rows.append(page.get_by_role("row", name="waiter"))
    expect(rows[0]).to_contain_text(f"{MARKUP}DPO · LoRA · my/secret")
    expect(rows[1]).to_contain_text("It is being checked and planned")
    expect(rows[1].get_by_role("cell").first).to_have_text(job_id[:12])


@pytest.mark.slow
def test_a_comparison_warns_of_jobs_that_hold_out_different_rows(embedded, visit, spec):
    trainings = ({}, {"learning_rate": 1e-3}, {"seed": 1})
    first, alike, reseeded = ids = [embedded.submit(spec(embedded, training=t)) for t in trainings]
    for job_id in ids:
        embedded.succeed(job_id)
    page = visit(embedded)
    for other, warnings in ((alike, 0), (reseeded, 1)):
        page.goto(f"{embedded.url}/#/compare?jobs={first},{other}")
        expect(page.get_by_role("link", name=other[:12])).to_be_visible()
        expect(page.get_by_text("hold out different rows")).to_have_count(warnings)


@on_the_api
def test_an_axis_tells_its_ticks_apart(api, visit):
    page = visit(api, f"jobs/{job_with_steps(api, [1.00001, 1.00005])}")
    expect(page.locator(".chart canvas")).to_have_count(8)
    ticks = page.evaluate("""async () => {
        const { default: uPlot } = await import("./dashboard/vendor/uplot.js");
        await new Promise(requestAnimationFrame);
        const entry = ({ root, axes }) => [root.closest("figure").ariaLabel, axes[1]._values];
        return Object.fromEntries(uPlot.sync("steps").plots.map(entry));
    }""")
    assert {"1.00002", "1.00003"} < set(ticks["Loss"])
    assert ticks["Peak memory"] == ["0 B", "512 MiB", "1 GiB"]


@on_the_api
@pytest.mark.slow
def test_a_chat_answer_that_loses_its_connection_says_so(api, visit):
    said = visit(api, "keys").evaluate("""async () => {
        const { streamAnswer } = await import("./dashboard/lib/chat.js");
        const pull = (stream) => stream.error(new TypeError("network error"));
        fetch = async () => new Response(new ReadableStream({ pull }));
        return streamAnswer({}).catch((error) => error.message);
    }""")
    assert said == "The answer broke off. Send it again."


@pytest.mark.slow
def test_pages_tell_the_sources_of_a_mix_apart(embedded, visit, spec):
    table = "prompt|completion\n" + "".join(f"red {n}|blue\n" for n in range(20)) + "no reply|\n"
    own = {"name": "table", "delimiter": "|", "on_bad_row": "skip"}
    listed = [{"file": embedded.upload(table.encode()), **own}]
    lists = [[{"sample": "tickets", "max_rows": rows}, *listed] for rows in (20, 21)]
    ids = [embedded.submit(spec(embedded) | {"data": {"train": each}}) for each in lists]
    for job_id in ids:
        embedded.succeed(job_id)
    page = visit(embedded, f"compare?jobs={','.join(ids)}")
    expect(page.get_by_text("hold out different rows")).to_have_count(1)
    page.goto(f"{embedded.url}/#/jobs/{ids[0]}?tab=report")
    expect(page.get_by_text(re.compile(r"^Line \d+ of table$")).first).to_be_visible()
    page.goto(f"{embedded.url}/#/jobs/{ids[0]}?tab=plan")
    page.get_by_text("Show them").click()
    expect(page.get_by_role("cell", name="no reply", exact=True)).to_be_visible()
