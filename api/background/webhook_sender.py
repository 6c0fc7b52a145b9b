"""Sends webhook deliveries, signed by the Standard Webhooks scheme."""

import asyncio
import json
import ssl
from datetime import UTC, datetime
from functools import cache

import httpx
import standardwebhooks

from api.background.webhook_hosts import allowed_url
from core.credentials import hide_credentials
from core.errors import TuneryError
from core.service import Service
from core.store import webhooks
from core.store.encryption import Cipher
from core.store.tables import Delivery, Webhook

DEADLINE_SECONDS = 15.0
_LEASE_SECONDS = DEADLINE_SECONDS + 10


def send_due(service: Service, webhook_id: str) -> None:
    """Sends a webhook's due deliveries in turn, so a receiver that hangs costs only one thread."""
    while True:
        with service.database.write() as tx:
            delivery = webhooks.claim(tx, webhook_id, _LEASE_SECONDS)
            if delivery is None:
                return
            webhook = tx.get_one(Webhook, webhook_id)
        status, error = send(webhook, delivery, service.cipher, service.settings.webhook_hosts)
        with service.database.write() as tx:
            webhooks.record(tx, delivery, status, error)


def send(
    webhook: Webhook,
    delivery: Delivery,
    cipher: Cipher,
    hosts: list[str],
    seconds: float = DEADLINE_SECONDS,
) -> tuple[int | None, str | None]:
    """Posts a delivery, and returns the response's status and, if it failed, the reason.

    Nothing else of the response is kept.
    """
    body = json.dumps(delivery.payload)
    loop = asyncio.new_event_loop()  # `asyncio.run` would wait for a name lookup that hangs
    try:
        url = allowed_url(webhook.url, hosts)
        headers = _headers(webhooks.secret_of(webhook, cipher), delivery, body)
        status = loop.run_until_complete(asyncio.wait_for(_post(url, headers, body), seconds))
    except TuneryError as error:
        return None, error.message
    except TimeoutError:
        return None, f"No answer within {seconds:g} s. Answer first, and do the work afterwards."
    except httpx.ProtocolError:  # its text quotes what the receiver wrote
        return None, "The receiver closed the connection, or did not answer in HTTP."
    except (httpx.HTTPError, OSError) as error:
        return None, f"The connection failed: {hide_credentials(str(error)) or 'it was cut'}."
    except Exception as error:  # if it were not recorded, it would be retried for ever
        cause = hide_credentials(f"{type(error).__name__}: {error}")[:300]
        return None, f"The API could not send it: {cause}. Tell the operator."
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
    if 200 <= status < 300:
        return status, None
    fix = " Redirects are not followed: register the final URL." if 300 <= status < 400 else ""
    return status, f"The receiver answered {status}.{fix}"


def _headers(secret: str, delivery: Delivery, body: str) -> dict[str, str]:
    now = datetime.now(UTC)
    return {
        "content-type": "application/json",
        "user-agent": "Tunery",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(delivery.id, now, body),
    }


async def _post(url: httpx.URL, headers: dict[str, str], body: str) -> int:
    # The caller sets the deadline. httpx's timeouts are per read, so a trickle of bytes evades
    # them.
    async with httpx.AsyncClient(verify=_tls(), timeout=None, follow_redirects=False) as client:
        request = client.build_request("POST", url, headers=headers, content=body)
        answer = await client.send(request, stream=True)
        await answer.aclose()
        return answer.status_code


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
