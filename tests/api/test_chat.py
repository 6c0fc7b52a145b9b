"""Chat through the official client, with real workers."""

import io
import tarfile
from contextlib import contextmanager

import openai
import psutil
import pytest
from sqlalchemy import select
from transformers import AutoModelForCausalLM

from api.http.relay import check_waiting
from core.errors import TuneryError
from core.store.database import Database
from core.store.tables import OpenChat, StoredChatReservation, Worker
from tests.support.api_requests import error_in
from tests.support.chat_api import GREEDY, chat, client_of, said
from tests.support.servers import wait_for
from tests.support.serving import ASKED, by_transformers
from tests.support.stack import Stack
from tests.support.tiny import TEMPLATE, jsonl, make_model, make_tokenizer, pair_rows


@contextmanager
def sql(stack):
    url = stack.environment.get("TUNERY_DATABASE_URL", f"sqlite:///{stack.home}/tunery.db")
    database = Database(url.replace("postgresql:", "postgresql+psycopg:"))
    with database.write() as tx:
        yield tx
    database.engine.dispose()


def rows(stack, table):
    with sql(stack) as tx:
        return tx.scalars(select(table)).all()


@pytest.fixture(scope="module")
def endless(model_root):
    """A request whose answer takes minutes: the model's one stop token is never the likeliest."""
    folder = make_model(model_root / "endless", max_position_embeddings=40_000)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[model.generation_config.eos_token_id] = 0
    model.save_pretrained(folder)
    return {"model": folder, "max_completion_tokens": 32_000, "logprobs": False}


def begun(stack, endless):
    stream = chat(stack, **endless, stream=True)
    while not next(stream).choices[0].delta.content:
        pass
    return stream


@pytest.mark.further
def test_greedy_chat_with_a_job_equals_transformers_on_its_downloaded_merge(
    service, finished, tiny, tmp_path
):
    download = service.http.get(f"/jobs/{finished['id']}/artifacts/merged")
    with tarfile.open(fileobj=io.BytesIO(download.content)) as tar:
        tar.extractall(tmp_path)
    answer = chat(service, finished["id"])
    assert said(answer) == by_transformers(tmp_path / "merged")
    assert (answer.model, answer.system_fingerprint) == (finished["id"], "cpu-float32")
    [process] = service.chat_processes()

    *_, early, last = service.items(finished["id"], "checkpoints")
    assert said(chat(service, tiny())) == by_transformers(tiny()) != said(answer)
    assert said(chat(service, early["id"])) != said(chat(service, last["id"])) == said(answer)
    assert service.chat_processes() == [process]
    assert not any(name.startswith("TUNERY_") for name in process.environ())


def test_a_stream_adds_up_to_the_whole_answer_and_no_prompt_is_kept(service, tiny):
    asked = {"messages": [{"role": "user", "content": "Say zebra-crossing."}]}
    drawn = GREEDY | asked | {"model": str(tiny()), "temperature": 1, "seed": 1, "n": 2}
    whole = chat(service, **drawn)
    completions = client_of(service).chat.completions
    with completions.stream(**drawn, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.logprobs.content, ours.finish_reason) == (
            theirs.message.content,
            theirs.logprobs.content,
            theirs.finish_reason,
        )
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert joined.usage == whole.usage and whole.usage.completion_tokens <= 16
    turns = [*ASKED, whole.choices[0].message.model_dump(), *ASKED]
    assert chat(service, tiny(), messages=turns).usage.prompt_tokens > whole.usage.prompt_tokens

    assert not list((service.home / "chats").iterdir()) and not rows(service, OpenChat)
    for file in (*service.home.glob("*.db*"), *service.folder.glob("*.log")):
        assert b"zebra" not in file.read_bytes()


def test_models_are_listed_for_those_who_may_see_them(service, finished, tiny):
    job_id, checkpoint = finished["id"], service.items(finished["id"], "checkpoints")[-1]["id"]
    listed = {model.id: model for model in client_of(service).models.list()}
    assert [listed[id].kind for id in (job_id, checkpoint, str(tiny()))] == [
        "job",
        "checkpoint",
        "base",
    ]
    for id in (job_id, checkpoint, str(tiny())):
        assert client_of(service).models.retrieve(id) == listed[id]
    other = service.as_new_user("chatter")
    for is_shared in (False, True, False):
        service.patch(f"/jobs/{job_id}", shared=is_shared)
        for id in (job_id, checkpoint):
            assert (id in [model.id for model in client_of(other).models.list()]) == is_shared
            answer = other.http.post("/chat/completions", json=GREEDY | {"model": id})
            assert answer.status_code == (200 if is_shared else 404)


@pytest.mark.parametrize("streams", [True, False])
def test_a_caller_who_hangs_up_stops_the_generation(embedded, endless, streams):
    chat(embedded, endless["model"])
    [process] = embedded.chat_processes()
    if streams:
        begun(embedded, endless).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            chat(embedded, **endless, timeout=1)
    chat(embedded, endless["model"], timeout=60)  # which would else wait for minutes
    assert embedded.chat_processes() == [process] and not rows(embedded, OpenChat)


def test_a_killed_chat_process_ends_the_stream_with_an_error(service, endless):
    stream = begun(service, endless)
    service.chat_processes()[0].kill()
    with pytest.raises(openai.APIError, match="was killed by SIGKILL"):
        list(stream)
    assert chat(service, endless["model"]).choices[0].finish_reason == "length"


def test_a_revoked_key_ends_its_stream(embedded, endless):
    user = embedded.as_new_user("leaver")
    stream = begun(user, endless)
    embedded.patch("/users/leaver", is_active=False)
    with pytest.raises(openai.APIError, match="no longer valid"):
        list(stream)


def test_a_request_waits_for_any_worker_that_may_have_room_and_not_for_ever():
    small = {"message": "Too large.", "code": "does_not_fit", "param": "model"}
    full = {"message": "No room.", "code": "no_room", "retry_seconds": 40}
    request = OpenChat(refusals={"small": small, "full": full})

    def refusal(*live, waited=0):
        with pytest.raises(TuneryError) as raised:
            check_waiting(request, set(live), waited, most=120)
        return raised.value.code, getattr(raised.value, "seconds", None)

    check_waiting(request, {"small", "full", "other"}, 119, most=120)
    assert refusal("small", "full", "other", waited=121) == ("busy", 10)
    assert refusal("small", "full") == ("no_room", 40)
    assert refusal("small") == ("does_not_fit", None)
    assert refusal() == ("no_worker", None)


def test_a_damaged_adapter_is_an_error_and_never_the_base(embedded, spec):
    given = spec(embedded, exports=["adapter"], training={"max_steps": 1})
    given["data"] |= {"system_prompt": "Be brief.", "eval_fraction": 0}
    job_id = embedded.succeed(embedded.submit(given))["id"]
    briefed = [{"role": "system", "content": "Be brief."}, *ASKED]
    assert said(chat(embedded, job_id)) == said(chat(embedded, job_id, messages=briefed))
    (embedded.artifact_path(job_id, "adapter") / "adapter_model.safetensors").unlink()
    with pytest.raises(openai.UnprocessableEntityError, match="safetensors is missing"):
        chat(embedded, job_id, stream=True)
    with pytest.raises(openai.NotFoundError, match="no/such-model"):
        chat(embedded, "no/such-model")


def test_a_reward_job_scores_replies(embedded, spec):
    given = spec(embedded, jsonl(pair_rows()), algorithm="reward", training={"max_steps": 1})
    given["data"]["eval_fraction"] = 0
    job_id = embedded.succeed(embedded.submit(given))["id"]
    scored = embedded.post(
        "/scores", json={"model": job_id, "messages": ASKED, "completions": ["red", "cat"]}
    )
    trial = {"graders": [{"type": "reward_model", "model": job_id}], "prompt": ASKED[0]["content"]}
    graded = embedded.post("/graders/try", json=trial | {"completion": "cat"})
    assert embedded.get(f"/models/{job_id}")["algorithm"] == "reward"
    first, second = (each["score"] for each in scored["data"])
    assert first != second == pytest.approx(graded["reward"], abs=1e-5)


@contextmanager
def box_of(stack, memory_bytes):
    """The worker's inventory, as the queue sees it."""
    with sql(stack) as tx:
        [worker] = tx.scalars(select(Worker).where(Worker.alive_until > tx.now))
        real, worker.devices = (
            worker.devices,
            [worker.devices[0] | {"memory_bytes": memory_bytes}],
        )
    try:
        yield
    finally:
        with sql(stack) as tx:
            tx.get_one(Worker, worker.id).devices = real


def test_chat_gives_way_to_a_job_and_says_when_to_come_back(service, spec, tiny):
    chat(service, tiny())
    [process], [worker] = service.chat_processes(), service.get("/workers")["data"]
    with box_of(service, int(1.6 * worker["chat"]["memory_bytes"])):  # for either, and not for both
        job_id = service.submit(spec(service, training={"max_steps": 10**6}))
        service.wait_for_status(job_id, "running")
        assert not process.is_running()
        with pytest.raises(openai.InternalServerError) as refused:
            chat(service, tiny())
    assert (refused.value.status_code, refused.value.code) == (503, "no_room")
    assert 5 <= int(refused.value.response.headers["retry-after"]) <= 3600
    assert said(chat(service, tiny())) == by_transformers(tiny())  # with room, beside the job
    assert service.get(f"/jobs/{job_id}")["status"] == "running"
    service.post(f"/jobs/{job_id}/cancel")
    service.wait_until_idle()


@pytest.mark.xdist_group("requests")
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"store": True}, "store"),
        ({"temprature": 1}, "temprature"),
        ({"max_tokens": 3}, "max_tokens"),
        ({"stop": [""]}, "stop.0"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, fields, param):
    answer = api.http.post("/chat/completions", json=GREEDY | {"model": "a/b"} | fields)
    assert error_in(answer, 422)["param"] == param


@pytest.mark.xdist_group("requests")
def test_settings_that_ask_for_nothing_pass_and_no_worker_is_said_at_once(api):
    inert = {"frequency_penalty": 0.0, "response_format": {"type": "text"}, "stop": None}
    answer = api.http.post("/chat/completions", json=GREEDY | {"model": "a/b"} | inert)
    assert error_in(answer, 503)["code"] == "no_worker" and answer.headers["retry-after"]
    assert not list((api.home / "chats").iterdir())


@pytest.mark.slow
def test_nothing_frozen_or_dead_hangs_a_caller_or_keeps_memory(tmp_path, model_root, endless):
    settings = {"TUNERY_LEASE_SECONDS": "6", "TUNERY_CHAT_IDLE_SECONDS": "1"}
    with Stack(tmp_path, model_root, **settings) as stack:
        stack.start("api").start("worker")
        worker = psutil.Process(stack.processes["worker"].pid)

        def fails(stream, words):
            with pytest.raises(openai.APIError, match=words):
                list(stream)

        chat(stack, endless["model"])
        wait_for(
            lambda: not (stack.chat_processes() or rows(stack, StoredChatReservation)),
            "the idle end",
        )

        stream = begun(stack, endless)
        stack.chat_processes()[0].suspend()
        fails(stream, "did nothing for")

        stream = begun(stack, endless)
        with sql(stack):  # or it might freeze with SQLite's lock, and hold up the API too
            worker.suspend()
        fails(stream, "died or froze")
        wait_for(lambda: not stack.chat_processes(), "the keeper to end it")
        worker.resume()
        wait_for(lambda: stack.get("/workers")["data"], "the worker to come back")

        stream = begun(stack, endless)
        stack.processes["api"].kill()
        with pytest.raises(openai.APIConnectionError):
            list(stream)
        wait_for(lambda: not stack.chat_processes(), "the answer to be given up")
        assert not list((stack.home / "chats").iterdir())

        stream = begun(stack.start("api"), endless)
        worker.kill()
        fails(stream, "died or froze")


def test_reasoning_comes_apart_from_the_text_whole_and_streamed(service, model_root):
    opening = TEMPLATE.replace("\n{% endif", "\n<think>{% endif")
    model = make_model(model_root / "thinking", tokenizer=make_tokenizer(template=opening))
    message = chat(service, model).choices[0].message
    assert (message.reasoning_content, message.content) == (by_transformers(model)[0].strip(), "")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(service, model, stream=True)]
    assert (
        "".join(d.get("reasoning_content", "") for d in deltas) == message.reasoning_content != ""
    )
    pieces = service.client().stream_chat(str(model), ASKED, temperature=0, max_tokens=8)
    assert "".join(piece.reasoning for piece in pieces) == message.reasoning_content
