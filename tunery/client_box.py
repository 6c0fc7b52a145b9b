"""The client's methods for the service's disk, and for a user's Hugging Face token."""

from collections.abc import Sequence

from tunery.client_base import BaseClient
from tunery.transport import UNHURRIED, route
from tunery.types import DiskUsage, HubToken, PruneResult


class BoxMethods(BaseClient):
    def disk_usage(self, *, user: str | None = None, limit: int = 100) -> DiskUsage:
        """Measures what uses the disk, and lists the `limit` largest jobs. Only an admin sees more
        than their own."""
        asked: dict[str, int | str] = {"limit": limit} | ({} if user is None else {"user": user})
        return DiskUsage(**self.request("GET", "/disk", params=asked, timeout=UNHURRIED))

    def prune(
        self,
        *,
        dry_run: bool,
        older_than_days: float = 7,
        kinds: Sequence[str] | None = None,
        user: str | None = None,
        ids: Sequence[str] | None = None,
    ) -> PruneResult:
        """Removes old `checkpoints`, `leftovers` and unused models in the `cache`, or only these
        `kinds`, which may name `orphans` too. `ids` limits it to items of an earlier dry run."""
        asked = {"dry_run": dry_run, "older_than_days": older_than_days}
        body = {**asked, "kinds": kinds, "user": user, "ids": ids}
        return PruneResult(**self.request("POST", "/disk/prune", json=body, timeout=UNHURRIED))

    def set_hub_token(self, token: str, *, user: str = "me") -> HubToken:
        """Stores the Hugging Face token that the user's plans, jobs and chat will use."""
        return HubToken(**self._transport.call("PUT", _token_of(user), json={"token": token}))

    def hub_token(self, *, user: str = "me") -> HubToken:
        """Says whether a token is stored. The service never returns the token."""
        return HubToken(**self.request("GET", _token_of(user)))

    def delete_hub_token(self, *, user: str = "me") -> HubToken:
        return HubToken(**self._transport.call("DELETE", _token_of(user)))


def _token_of(user: str) -> str:
    return route("users", user, "hub-token")
