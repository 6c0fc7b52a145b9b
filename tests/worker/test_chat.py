"""The worker's side of chat, with no chat process."""

import threading

from core.service import Service
from core.settings import Settings
from core.store import accounts, chats
from tests.support import store_steps as steps
from tests.support.servers import wait_for
from worker.work.chat import Chat
from worker.work.supervisor import Context


def test_a_request_whose_answer_cannot_be_written_is_dropped_and_not_left_waiting(tmp_path):
    service = Service.open(Settings(home=tmp_path))
    (service.storage.chat("asked") / chats.ANSWER).mkdir(parents=True)  # so every write fails
    with service.database.write() as tx:
        accounts.set_admin_key(tx, "key")
        steps.add_worker(tx)
        chats.ask(tx, steps.user(tx), "asked", "a/b", 10**6)

    def is_dropped():
        with service.database.read() as tx:
            return not chats.is_wanted(tx, "asked")

    context = Context(service, None, threading.Event())
    chat = Chat(context, "worker", [], lambda: None)
    chat.start()
    try:
        wait_for(is_dropped, "the request to be dropped")
    finally:
        context.stopping.set()
        chat.join()
    assert not service.storage.chat("asked").exists()
