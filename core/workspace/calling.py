"""How a job's ranks call graders that may fail, such as those in its owner's own process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from core.engine.ranks import Ranks
from core.graders.channel import Channel
from core.graders.failures import GradingError
from core.protocol.tasks import Failed
from core.workspace.job import Job

_channel_of = cache(Channel)


def client_channel(job: Job) -> Channel:
    """Returns this process's channel to the process of the job's owner."""
    return _channel_of(job.task.attempt_folder)


@contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """Raises one rank's GradingError on all ranks, so that they can save a checkpoint together.

    Every rank must enter the block, and nothing in it may wait for another rank.
    """
    own = []
    try:
        yield
    except GradingError as error:
        if ranks.count == 1:
            raise
        own = [Failed.of(error)]
    if failures := ranks.gather(own):
        raise GradingError(failures[0].message, code=failures[0].code, param=failures[0].param)
