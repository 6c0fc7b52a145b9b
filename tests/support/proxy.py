"""A proxy on loopback that loses responses and cuts streams."""

import re
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    def __init__(self, target):
        self.target, self.requests, self.faults, self._sockets = target, [], [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener, *self._sockets)

    def lose_answer(self, pattern):
        """Lets the next matching request reach the service, and drops its response."""
        self.cut_answer(pattern, 0)

    def cut_answer(self, pattern, after_bytes):
        self.faults.append((pattern, after_bytes))

    def seen(self, pattern):
        """Returns the request line and headers of each request that matches."""
        return [head for head in self.requests if re.match(pattern, head, re.S)]

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        allowed = [None]
        with near, socket.socket() as far, suppress(OSError):
            self._sockets += [near, far]
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            far.connect(("127.0.0.1", urlsplit(self.target).port))
            threading.Thread(target=_answer, args=[far, near, allowed], daemon=True).start()
            while chunk := near.recv(2**16):
                if re.match(rb"[A-Z]+ /\S* HTTP/1.1\r\n", chunk):
                    allowed[0] = self._admit(chunk.partition(b"\r\n\r\n")[0].decode())
                far.sendall(chunk)
            _close(far)

    def _admit(self, head):
        self.requests.append(head)
        for fault in self.faults:
            if re.match(fault[0], head):
                self.faults.remove(fault)
                return fault[1]
        return None


def _answer(far, near, allowed):
    with suppress(OSError):
        while chunk := far.recv(2**16):
            near.sendall(chunk[: allowed[0]])
            if allowed[0] is not None:
                allowed[0] -= len(chunk)
                if allowed[0] <= 0:
                    break
    _close(near, far)


def _close(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
