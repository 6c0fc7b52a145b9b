"""Jobs for the tests on simulated GPUs."""

from core.protocol.tasks import Note


def warnings(run):
    return {u.type: u.message for u in run.updates if isinstance(u, Note) and u.level == "warn"}
