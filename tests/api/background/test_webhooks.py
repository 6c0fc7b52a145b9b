"""Webhooks, from real APIs to receivers on loopback."""

import json

import openai
import pytest
import standardwebhooks
from pydantic import ValidationError
from sqlalchemy import update

from api.background.webhook_hosts import allowed_url
from api.background.webhook_sender import send
from core.errors import TuneryError
from core.settings import Settings
from core.store.database import Database
from core.store.encryption import Cipher
from core.store.tables import Delivery, Webhook
from tests.support.api_requests import SAMPLE, error_in
from tests.support.receiver import Receiver
from tests.support.servers import wait_for
from tests.support.stack import Stack

pytestmark = pytest.mark.xdist_group("requests")
HOSTS = "Hooks.invalid, *.team.invalid,ci.invalid:8443"


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def stack(tmp_path_factory, receiver):
    with Stack(tmp_path_factory.mktemp("hooks"), TUNERY_WEBHOOK_HOSTS=receiver.host) as stack:
        yield stack.start("api")


def register(user, url, **fields):
    hook = user.post("/webhooks", json={"url": url, **fields})
    return hook | {"route": f"/webhooks/{hook['id']}"}


def end_a_job(user, **fields):
    return user.post(f"/jobs/{user.submit(SAMPLE | fields)}/cancel")["id"]


def latest(user, hook, until):
    def reached():
        delivery = user.get(f"{hook['route']}/deliveries")["data"][0]
        return delivery if until(delivery) else None

    return wait_for(reached, "the delivery")


def test_an_ending_arrives_signed_in_either_shape(stack, receiver):
    user = stack.as_new_user("signed")
    own = register(user, f"{receiver.url}/own")
    theirs = register(user, f"{receiver.url}/openai", format="openai")
    unasked = register(user, f"{receiver.url}/unasked", events=["job.failed"])
    job_id = end_a_job(user, name="é \r\n", metadata={"sweep": "1"})

    got = receiver.wait("/own")
    event = standardwebhooks.Webhook(own["secret"]).verify(got.body, got.headers)
    assert (event["type"], event["id"]) == ("job.cancelled", got.headers["webhook-id"])
    expected = {"id": job_id, "name": "é \r\n", "owner": "signed", "metadata": {"sweep": "1"}}
    assert expected.items() <= event["data"].items()
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(theirs["secret"]).verify(got.body, got.headers)

    got = receiver.wait("/openai")
    client = openai.OpenAI(api_key="none", base_url=receiver.url, webhook_secret=theirs["secret"])
    unwrapped = client.webhooks.unwrap(got.body, got.headers)
    assert type(unwrapped).__name__ == "FineTuningJobCancelledWebhookEvent"
    assert type(unwrapped).model_validate_json(got.body).data.id == job_id

    delivery = latest(user, own, lambda each: each["status"] == "delivered")
    assert (delivery["payload"], delivery["attempts"]) == (event, 1)
    assert user.get(f"{unasked['route']}/deliveries")["data"] == []
    assert "whsec_" not in stack.http.get("/webhooks").text + user.http.get(own["route"]).text
    assert user.http.delete(own["route"]).json()["deleted"]
    assert [each["id"] for each in user.get("/webhooks")["data"]] == [unasked["id"], theirs["id"]]


def test_a_test_is_tried_once_follows_no_redirect_and_can_be_sent_again(stack, receiver):
    user = stack.as_new_user("tester")
    hook = register(user, f"{receiver.url}/moved")
    receiver.answers["/moved"], receiver.location = 307, "/elsewhere"
    sent = user.post(f"{hook['route']}/test")
    failed = latest(user, hook, lambda each: each["status"] == "failed")
    assert failed["last_response_status"] == 307 and "not followed" in failed["last_error"]
    assert "private" not in json.dumps(failed) and not receiver.got("/elsewhere")
    del receiver.answers["/moved"]
    user.post(f"{hook['route']}/deliveries/{sent['id']}/resend")
    again = latest(user, hook, lambda each: each["status"] == "delivered")
    assert (again["attempts"], again["last_error"]) == (2, None)
    assert [each.headers["webhook-id"] for each in receiver.got("/moved")] == [sent["id"]] * 2
    newer = user.post(f"{hook['route']}/test")
    assert user.get(f"{hook['route']}/deliveries", after=newer["id"])["data"] == [again]


def test_two_apis_send_each_message_once_and_one_goes_on_where_the_other_was_killed(
    stack, receiver
):
    user, first = stack.as_new_user("patient"), stack.processes["api"]
    stuck, quick = (register(user, f"{receiver.url}/{path}") for path in ("stuck", "quick"))
    receiver.answers["/stuck"] = "hang"
    job_ids = [end_a_job(user)]
    cut_off = receiver.wait("/stuck")
    job_ids.append(end_a_job(user))
    receiver.wait("/quick", 2)
    assert len(receiver.got("/stuck")) == 1

    del receiver.answers["/stuck"]
    stack.processes["first"] = first
    (stack.folder / "api.log").rename(stack.folder / "first.log")
    stack.start("api")
    job_ids += [end_a_job(user) for _ in range(6)]

    def all_arrived(hook):
        deliveries = stack.get(f"{hook['route']}/deliveries")["data"]
        return all(each["status"] == "delivered" for each in deliveries)

    wait_for(lambda: all_arrived(quick), "the receiver that does not hang")
    ended = [json.loads(each.body)["data"]["id"] for each in receiver.got("/quick")]
    assert sorted(ended) == sorted(job_ids)

    first.kill()
    first.wait()
    with Database(f"sqlite:///{stack.home}/tunery.db").write() as tx:  # as when leases run out
        tx.execute(update(Delivery).filter_by(status="pending").values(due_at=tx.now))
    wait_for(lambda: all_arrived(stuck), "the other API to send the rest")
    same = [each for each in receiver.got("/stuck") if each.body == cut_off.body]
    assert len(same) > 1 and len({each.headers["webhook-id"] for each in same}) == 1


def send_to(url, hosts, **options):
    cipher = Cipher(Settings(home="/nonexistent", encryption_key="k" * 32))
    webhook = Webhook(url=url, secret=cipher.encrypt("whsec_c2VjcmV0"))
    return send(webhook, Delivery(id="msg-1", payload={}), cipher, hosts, **options)


def test_no_answer_holds_the_sender_past_its_deadline_or_is_shown(receiver):
    receiver.answers |= {f"/{kind}": kind for kind in ("drip", "endless", "garbage")}
    hosts = [receiver.host]
    assert send_to(f"{receiver.url}/endless", hosts) == (200, None)
    assert "No answer within 0.3 s" in send_to(f"{receiver.url}/drip", hosts, seconds=0.3)[1]
    status, error = send_to(f"{receiver.url}/garbage", hosts)
    assert status is None and "HTTP" in error and "private" not in error


def test_a_fault_of_the_sender_is_a_failed_attempt(receiver, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"gopher://me:private@{receiver.host}")
    status, error = send_to(f"{receiver.url}/proxied", [receiver.host])
    assert status is None and "proxy" in error and "private" not in error


def test_a_host_that_is_not_listed_is_refused_at_registering_and_at_sending(api, stack, receiver):
    with Receiver() as unlisted:
        by_name = f"http://localhost:{receiver.server_port}/unlisted"
        for caller, url in ((api, unlisted.url), (stack, unlisted.url), (stack, by_name)):
            error = error_in(caller.http.post("/webhooks", json={"url": url}), 422)
            assert error["param"] == "url" and "TUNERY_WEBHOOK_HOSTS" in error["message"]
            assert "TUNERY_WEBHOOK_HOSTS" in send_to(url, [receiver.host])[1]
        assert unlisted.requests == [] and not receiver.got("/unlisted")


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("https://HOOKS.invalid/a?b=c", None),
        ("http://hooks.invalid:80", None),
        ("https://a.b.team.invalid", None),
        ("https://ci.invalid:8443", None),
        ("https://ci.invalid", "host_not_allowed"),
        ("https://hooks.invalid:8443", "host_not_allowed"),
        ("https://hooks.invalid:0", "host_not_allowed"),
        ("https://team.invalid", "host_not_allowed"),
        ("https://otherteam.invalid", "host_not_allowed"),
        ("https://hooks.invalid.other.invalid", "host_not_allowed"),
        ("https://other.invalid/hooks.invalid", "host_not_allowed"),
        ("https://other.invalid#.team.invalid", "host_not_allowed"),
        ("https://other.invalid\\.team.invalid", "host_not_allowed"),
        ("https://hooks.invalid@other.invalid", "invalid_value"),
        ("https://hooks.invalid:99999", "invalid_value"),
        ("https://hooks.invalid/\0", "invalid_value"),
        ("https://hooks.invalid/\ud800", "invalid_value"),
        ("https://xn--.invalid", "invalid_value"),
        ("ftp://hooks.invalid", "invalid_value"),
        ("hooks.invalid", "invalid_value"),
    ],
)
def test_an_entry_covers_its_own_host_and_port(url, code):
    try:
        allowed_url(url, Settings(webhook_hosts=HOSTS).webhook_hosts)
    except TuneryError as error:
        assert error.code == code
    else:
        assert code is None


@pytest.mark.parametrize("entry", ["https://a.invalid", "a.invalid/path", "*"])
def test_an_entry_that_is_no_host_stops_the_start(entry):
    with pytest.raises(ValidationError, match="entry 2 is not a host"):
        Settings(webhook_hosts=f"b.invalid,{entry}")
