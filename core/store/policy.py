"""The team's policy. The API stores it at startup, so that every worker applies the same one."""

from core.settings import Policy
from core.store.database import Transaction
from core.store.tables import StoredPolicy


def current_policy(tx: Transaction) -> Policy:
    if "policy" not in tx.info:
        stored = tx.get(StoredPolicy, 1)
        tx.info["policy"] = Policy.model_validate(stored.rules if stored else {})
    return tx.info["policy"]


def set_policy(tx: Transaction, policy: Policy) -> None:
    tx.merge(StoredPolicy(id=1, rules=policy.model_dump(include=set(Policy.model_fields))))
    tx.info.pop("policy", None)
