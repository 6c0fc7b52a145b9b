"""The command line against the real service."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from typer.main import get_command

from tests.support.mock_hub import TOKEN, MockHub
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.stack import TUNERY
from tests.support.tiny import echo_rows, jsonl
from tunery import Unreachable, cli
from tunery.commands import output

SAMPLE = {"model": "some/model", "data": {"train": {"sample": "tickets"}}}
NASTY = "[bold]x[/] :smile: \x1b]0;title\x07\u202e"
# As a shell would start it. A test run in the background ignores SIGINT, and hands that down.
IN_FOREGROUND = (
    "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.login_tty(0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
CTRL_C = b"\x03"
on_api = pytest.mark.xdist_group("requests")
on_sqlite = pytest.mark.parametrize(
    "service", [pytest.param("sqlite", marks=pytest.mark.xdist_group("sqlite"))], indirect=True
)


@contextmanager
def terminal(*arguments):
    """A command on a terminal of its own."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160", "NO_COLOR": ""}
    command = [sys.executable, "-c", IN_FOREGROUND, *TUNERY, *arguments]
    process = subprocess.Popen(command, env=environment, stdin=theirs)
    shown = bytearray()

    def expect(text):
        def is_shown():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 2**16))
            return text.encode() in shown

        wait_for(is_shown, f"'{text}' on the terminal", 60)
        return shown.decode(errors="replace")

    try:
        yield SimpleNamespace(process=process, expect=expect, type=lambda t: os.write(ours, t))
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *TUNERY[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    heavy = {"httpx", "torch", "rich", "yaml", "huggingface_hub", "api", "core", "worker"}
    assert "train" in done.stdout and "typer" in imported and not imported & heavy


def test_every_command_takes_json():
    def leaves(command):
        below = getattr(command, "commands", {}).values()
        return [leaf for each in below for leaf in leaves(each)] or [command]

    commands = leaves(get_command(cli.app))
    assert len(commands) > 30
    assert [c.name for c in commands if not any("--json" in p.opts for p in c.params)] == []


@on_api
def test_errors_have_their_exit_codes_and_are_json(tunery, api):
    assert tunery("show", "job-0", "--json", code=1).last["error"]["code"] == "not_found"
    assert tunery("--json", "jobs", "--limit", "x", code=2).last["error"]["code"] == "usage"
    assert "absent.yaml" in tunery("submit", "absent.yaml", code=1).err
    assert re.fullmatch(r"tunery \d\S+\n", tunery("--version").out)
    job_id = api.submit(SAMPLE)
    assert tunery("pause", job_id, "--json").last["status"] == "paused"
    assert f"tunery resume {job_id}" in tunery("watch", job_id, "--timeout", 0, code=5).out
    assert tunery("resume", job_id).out == f"{job_id} is validating.\n"
    assert "no export" in tunery("download", job_id, code=1).err
    tunery("cancel", job_id)
    *events, job, error = tunery("watch", job_id, "--json", code=4).lines
    assert [event["id"] for event in events] == [e["id"] for e in api.items(job_id, "events")]
    assert job["status"] == error["error"]["code"] == "cancelled"
    tunery("logs", "-f", job_id, code=4)
    tunery("retry", job_id, "--time-limit", 77)
    assert api.get(f"/jobs/{job_id}")["spec"]["resources"]["time_limit_seconds"] == 77
    assert "Cancel it first" in tunery("delete", job_id, code=1).err
    assert job_id in [entry["id"] for entry in tunery("queue", "--json").last["data"]]


@on_api
def test_a_mend_is_named_as_a_command_and_not_as_a_route(tunery, api):
    going, ended = api.submit(SAMPLE), api.submit(SAMPLE)
    tunery("cancel", ended)
    sample = ["train", "some/model", "sample:tickets"]
    for arguments, mend in [
        (["show", "job-0"], "`tunery jobs`"),
        (["files", "delete", "file-0"], "`tunery files`"),
        (["keys", "revoke", "key-0"], "`tunery keys list`"),
        (["users", "remove", "nobody-0"], "`tunery users list`"),
        (["workers", "drain", "worker-0"], "`tunery workers list`"),
        (["resume", ended], f"`tunery retry {ended}`"),
        (["train", f"ckpt-{'0' * 24}", "sample:tickets", "--no-plan"], "`tunery show JOB`"),
        ([*sample, "--set", "data.eval={a: 1}"], "a local file"),
        ([*sample, "--set", "lr=1e-3"], "'training.learning_rate'"),
        ([*sample, "--set", "epochs=2"], "'training.epochs'"),
        (["train", "some/model", "."], "is a folder"),
        (["plan", "some/model"], "give DATA"),
    ]:
        said = tunery(*arguments, code=1).err
        assert mend in said and "/v1" not in said, said
    assert "set twice" in tunery(*sample, "--lr", 1, "--lr", 2, code=2).err
    doubted = tunery(*sample, "--detach", "--set", "chat_template_args.think=no").err
    assert "is the text 'no'" in doubted

    changed, refusal = tunery("pause", ended, going, "--json", code=1).lines
    assert [(job["id"], job["status"]) for job in changed["data"]] == [(going, "paused")]
    assert refusal["error"]["message"].startswith(ended)


@on_api
def test_a_sweep_uploads_once_and_is_handled_as_one(tunery, api, tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/rows.jsonl").write_text(uuid.uuid4().hex)
    (tmp_path / "specs/a.yaml").write_text(
        "model: some/model\nname: no\ndata: {train: rows.jsonl}\ntraining: {learning_rate: 5e-4}"
    )
    name = uuid.uuid4().hex
    refused = tunery("submit", "specs/a.yaml", "--lora-r", "4,0", "--name", name, code=1).err
    assert "With r=0: lora.r" in refused and "Nothing was submitted" in refused
    assert not api.get("/jobs", name=f"{name} r=4")["data"]
    for setting, mend in {"lora.r=[4,8]": "without brackets", "lora.targets=a,b": "[A,B]"}.items():
        assert mend in tunery("submit", "specs/a.yaml", "--set", setting, code=1).err

    done = tunery("submit", "specs/a.yaml", "--lora-r", "4,8", "--json")
    [sweep] = done.lines
    assert "No worker" in done.err and sweep["url"] == f"{api.url}/#/compare?sweep={sweep['id']}"
    jobs = api.get("/jobs", **{"metadata[sweep]": sweep["id"]})["data"][::-1]
    assert [(j["name"], j["spec"]["lora"]["r"]) for j in jobs] == [("no r=4", 4), ("no r=8", 8)]
    assert jobs[0]["spec"]["training"]["learning_rate"] == 5e-4
    [file_id] = {job["spec"]["data"]["train"] for job in jobs}
    assert tunery("files", "upload", "specs/rows.jsonl").out == f"{file_id}\n"
    assert file_id in tunery("files").out
    listed = tunery("jobs", "--sweep", sweep["id"], "--limit", 1, "--json").last
    assert listed["has_more"] and listed["data"][0]["id"] == jobs[1]["id"]

    assert tunery("cancel", sweep["id"]).out.count("is cancelled") == 2
    ending = tunery("watch", sweep["id"], code=4).out
    assert re.search(r"no r=8 +- +- +cancelled", ending) and sweep["url"] in ending
    assert len(tunery("delete", sweep["id"], "--json").last["data"]) == 2
    tunery("files", "delete", file_id)
    assert file_id not in tunery("files", "list").out


@on_api
def test_a_sweep_that_is_refused_halfway_names_what_it_submitted(tunery, api, monkeypatch):
    user = api.as_new_user(f"u{uuid.uuid4().hex}", limits={"max_queued_jobs": 1})
    monkeypatch.setenv("TUNERY_API_KEY", user.client().connection.key)
    said = tunery("submit", "-", "--seed", "1,2", stdin=json.dumps(SAMPLE), code=1).err
    [job] = [job for job in user.get("/jobs")["data"] if not job["shared"]]
    assert "1 of the 2 jobs" in said and f"tunery cancel {job['id']}" in said


@on_api
def test_a_stored_key_is_checked_private_and_for_its_own_url(tunery, api, tmp_path, monkeypatch):
    name, stored = f"u{uuid.uuid4().hex}", tmp_path / "config/tunery/login.json"
    key = tunery("users", "add", name, "--json").last["secret"]
    tunery("login", stdin="wrong\n", code=1)
    assert not stored.exists()
    with terminal("login") as login:
        login.expect(f"Key for {api.url}: ")
        login.type(f"{key}\n".encode())
        assert key not in login.expect(f"as {name}")
    assert stored.stat().st_mode & 0o777 == 0o600
    assert [user["name"] for user in tunery("users", "list", "--json").last["data"]] == [name]
    with Proxy(api.url) as other, monkeypatch.context() as changed:
        changed.setenv("TUNERY_URL", other.url)
        changed.setenv("TUNERY_HOME", str(tmp_path))  # away from the admin's key
        assert "no key for" in tunery("jobs", code=1).err and not other.requests
    tunery("logout")
    assert key not in stored.read_text() and "admin" in tunery("users", "list").out


@on_api
def test_the_doctor_checks_url_key_and_workers(tunery, monkeypatch):
    def found():
        checks = tunery("doctor", "--no-box", "--json", code=1).last["checks"]
        return {check["name"]: check["status"] for check in checks}

    assert found() == {"service": "ok", "key": "ok", "workers": "fail"}
    monkeypatch.setenv("TUNERY_API_KEY", "wrong")
    assert found() == {"key": "fail"}
    assert "from TUNERY_API_KEY" in tunery("jobs", code=1).err


@on_api
def test_ctrl_c_stops_watching_and_not_the_job_and_names_stay_text(tunery, api):
    ids = [api.submit(SAMPLE | {"name": NASTY}) for _ in range(2)]
    with terminal("watch", *ids) as watching:
        watching.expect("━")
        watching.type(CTRL_C)
        shown = watching.expect(f"tunery watch {ids[0]} {ids[1]}")
        assert watching.process.wait(60) == 130
    assert api.get(f"/jobs/{ids[0]}")["status"] == "validating"
    for text in (shown, tunery("show", ids[0]).out, tunery("jobs", "--name", NASTY).out):
        assert r"[bold]x[/] :smile: \x1b]0;title\x07\u202e" in text and "\x07" not in text


@on_api
def test_a_closed_pipe_is_quiet(tunery):
    out, into = os.pipe()
    os.close(out)
    done = subprocess.run([*TUNERY, "jobs"], stdout=into, stderr=subprocess.PIPE)
    os.close(into)
    assert (done.returncode, done.stderr) == (141, b"")


@on_api
def test_closed_and_full_streams_and_bytes_that_are_no_text_end_without_a_traceback(tunery):
    for line, code, said in [
        ('"$@" jobs >&- 2>&-', 0, ""),
        ('"$@" chat some/model <&-', 2, "The prompt is empty.\n"),
        ('"$@" jobs --json >/dev/full', 1, "No space left on device.\n"),
        (r"printf '\351' | PYTHONIOENCODING=utf-8:strict " '"$@" login', 1, "no key has.\n"),
    ]:
        done = subprocess.run(["sh", "-c", line, "sh", *TUNERY], capture_output=True, text=True)
        assert done.returncode == code and done.stderr.endswith(said), done.stderr
    assert "is not UTF-8" in tunery("jobs", "--name", "caf\udce9", code=1).err


@on_sqlite
def test_train_plans_follows_and_leads_on_to_the_weights(tunery, service, tiny, tmp_path):
    rows = [{"prompt": "Say \x1b[2J.", "completion": "hi"}, *echo_rows(60)]
    (tmp_path / "rows.jsonl").write_bytes(jsonl(rows))
    shown = tunery(
        "train", tiny(), "rows.jsonl", "--max-steps", 3, "--set", "exports=[adapter]"
    ).out
    [job_id] = set(re.findall(r"job-\w+", shown))
    job = service.get(f"/jobs/{job_id}")
    [trained] = [span["text"] for span in job["plan"]["preview"][0]["spans"] if span["trained"]]
    assert f"⟦{trained}⟧" in shown and r"Say \x1b[2J." in shown and "\x1b" not in shown
    assert job["status"] == "succeeded" and "Step 3 of 3" in shown and "Verdict: " in shown
    assert f"tunery download {job_id}" in shown
    assert re.search(r"Time +about \d", shown) and "--max-steps 60" in shown
    assert "Not adapted: lm_head (it is the output head)" in shown
    merge = tunery("plan", "-", stdin=f"model: {job_id}\nalgorithm: merge").out
    assert re.search("Algorithm +merge", merge) and "Steps" not in merge
    assert tunery("download", job_id).out == f"{job_id}-adapter\n"
    weights = service.artifact_path(job_id, "adapter") / "adapter_model.safetensors"
    assert (tmp_path / f"{job_id}-adapter" / weights.name).read_bytes() == weights.read_bytes()


@on_sqlite
def test_train_stops_at_a_table_of_texts_and_labels_and_offers_the_mapping(
    tunery, service, tiny, tmp_path
):
    (tmp_path / "rows.csv").write_text('text,"team, label"\nSay red.,red\nSay blue.,blue\n')
    train = ["train", str(tiny()), "rows.csv", "--max-steps", "1000000", "--detach"]
    seen = {job["id"] for job in service.get("/jobs")["data"]}

    def columns_of_new_jobs():
        jobs = [job for job in service.get("/jobs")["data"] if job["id"] not in seen]
        for job in jobs:
            tunery("cancel", job["id"])
            seen.add(job["id"])
        return [job["submitted_spec"]["data"]["columns"] for job in jobs]

    stopped = tunery(*train, "--json", code=1).last["error"]
    assert (stopped["code"], columns_of_new_jobs()) == ("mapping_needed", [])
    to_answer, to_model = map(shlex.split, re.findall("add: (.*)", stopped["message"]))
    mapped = {"prompt": "text", "completion": "team, label"}
    for flags, columns in ((to_answer, mapped), (to_model, {"text": "text"})):
        tunery(*train, *flags)
        assert columns_of_new_jobs() == [columns]
    with terminal(*train) as shown:
        shown.expect("answer 'text' with 'team, label'? [Y/n]")
        shown.type(b"\n")
        shown.expect("tunery watch job-")
    assert columns_of_new_jobs() == [mapped]


@on_sqlite
def test_a_job_that_fails_exits_with_3(tunery, service):
    done = tunery("train", "./absent", "sample:tickets", "--no-plan", "--json", code=3)
    assert done.last["error"]["param"] == "model" and done.lines[-2]["status"] == "failed"


@on_sqlite
def test_a_job_at_its_time_limit_names_the_command_that_goes_on(tunery, service, spec):
    limited = spec(service, training={"max_steps": 10**6}, resources={"time_limit_seconds": 1})
    job_id = service.submit(limited)
    mend = f"`tunery retry {job_id} --time-limit SECONDS`"
    for command, code in (("watch", 3), ("retry", 1)):
        said = tunery(command, job_id, code=code).err
        assert mend in said and said.count("tunery retry") == 1


@on_sqlite
def test_a_finished_job_is_shown_and_answers(tunery, service, finished):
    job_id = finished["id"]
    report = service.get(f"/jobs/{job_id}/report")
    assert tunery("report", job_id, "--json").lines == [report]
    figures = rf"{report['held_out']['before']:.4g} +(loss )?{report['held_out']['after']:.4g}"
    for arguments in ([job_id], [job_id, job_id]):
        assert re.search(figures, tunery("report", *arguments).out)
    assert tunery("plan", job_id, "--json").lines == [finished["plan"]]
    assert "checkpoint-6" in tunery("show", job_id).out
    texts = [line["text"] for line in tunery("logs", job_id, "-f", "--json").lines]
    assert "".join(texts) == service.http.get(f"/jobs/{job_id}/logs").text

    def answer(*turns):
        roles = ["user", "assistant", "user"]
        messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
        return service.client().chat(job_id, messages, temperature=0, max_tokens=6)

    first = answer("Say cat.").text
    streamed = tunery("chat", job_id, "--max-tokens", 6, stdin="Say cat.\n").out
    assert streamed == output.safe(first, keep="\n\t") + "\n"
    with terminal("chat", job_id, "--max-tokens", "6", "--json") as chat:
        chat.expect("> ")
        chat.type(b"Say cat.\nSay dog.\n")
        chat.expect(f'"prompt_tokens": {answer("Say cat.", first, "Say dog.").usage.prompt_tokens}')
        chat.type(b"\x04")
        assert chat.process.wait(60) == 0
    with Proxy(service.url) as proxy, pytest.raises(Unreachable):
        proxy.cut_answer("POST", 400)
        list(service.client(proxy.url).stream_chat(job_id, "Say cat.", max_tokens=6))


@on_sqlite
def test_push_is_private_and_whole_and_the_token_stays_with_the_hub(
    tunery, service, finished, tmp_path
):
    client = service.client()
    with MockHub() as hub, Proxy(service.url) as proxy:
        environment = os.environ | hub.environment | {"HF_HOME": str(tmp_path)}
        afar = {"TUNERY_URL": proxy.url, "TUNERY_API_KEY": client.connection.key}

        def push(*arguments, **changes):
            command = [*TUNERY, "push", finished["id"], "ada/triage", "--json", *arguments]
            done = subprocess.run(command, env=environment | changes, capture_output=True)
            return json.loads(done.stdout)

        def is_pushed(name):
            files = {f.name: f.sha256 for f in client.artifact(finished["id"], name).files}
            return hub.repositories["ada/triage"] == {"private": True, "files": files}

        pushed = push("--artifact", "adapter", HF_HUB_DISABLE_XET="1", **afar)
        assert pushed["url"] == f"{hub.url}/ada/triage" and is_pushed("adapter")
        assert len(hub.blobs) == 1 and not list((tmp_path / "cache/tunery").iterdir())
        assert "--replace" in push()["error"]["message"]
        assert push("--replace", HF_HUB_DISABLE_XET="0").get("artifact") == "merged"
        assert is_pushed("merged") and hub.xet_bytes
        hub.repositories["ada/triage"]["private"] = False
        assert "is public" in push("--replace")["error"]["message"]
        assert TOKEN not in "".join(proxy.requests)
        assert client.connection.key not in "".join(hub.heads)
