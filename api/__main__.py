"""The process behind `tunery api`."""

import argparse
import json
import signal
import socket
import sys

from api.http.address import record_address, url_of
from api.http.processes import STOP_SIGNALS, serve
from core.errors import TuneryError
from core.service import Service, open_or_exit
from core.store import accounts
from core.store.policy import set_policy


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--show-key", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    listener = _listen(arguments.host, arguments.port)
    service = open_or_exit("api")
    key, key_place = _admin_key(service)
    with service.database.write() as tx:
        set_policy(tx, service.settings)

    url = url_of(arguments.host, listener.getsockname()[1])
    for number in STOP_SIGNALS:
        # uvicorn raises the signal again once it has stopped; a clean stop should exit with 0.
        signal.signal(number, lambda *_: sys.exit(0))
    with record_address(service.storage.home, listener):
        _announce(url, key if arguments.show_key else None, key_place, arguments.json)
        serve(service, listener)


def _announce(url: str, key: str | None, key_place: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"object": "service", "url": url, "admin_key": key}))
    else:
        print(f"Tunery is at {url} (docs: {url}/docs)")
        print(f"Admin key: {key} ({key_place})" if key else f"Admin key: {key_place}")
    sys.stdout.flush()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        sys.exit(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.")
    # asyncio sets this only on its own sockets. Without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _admin_key(service: Service) -> tuple[str | None, str]:
    """Returns the admin key and where it is kept, or None and how to replace a revoked one."""
    path, given = service.storage.home / "admin.key", service.settings.admin_key
    try:
        with service.database.write() as tx:
            key = given.get_secret_value().strip() if given else accounts.secret_from(path)
            accounts.set_admin_key(tx, key)
            if accounts.is_revoked_admin_key(tx, key):
                return None, f"revoked. {accounts.WAY_BACK_IN}"
    except TuneryError as error:
        sys.exit(error.message)
    return key, "from TUNERY_ADMIN_KEY" if given else f"in {path}"


if __name__ == "__main__":
    main()
