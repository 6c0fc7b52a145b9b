"""What a job's process tells its worker about grading, apart from the scores."""

from core.protocol.tasks import Note

# A checkpoint holds this empty file if grading failed in its step's held-out measure.
UNMEASURED = "unmeasured"
CODE_HASH = "code_hash"
UNREADABLE_JUDGEMENT = "unreadable_judgement"  # the type of a note that counts such verdicts


def code_hash_note(name: str, sha256: str) -> Note:
    """Returns the update that records the hash of a job's code, such as `plug-in/word_budget`."""
    return Note(type=CODE_HASH, message="", data={"name": name, "sha256": sha256})
