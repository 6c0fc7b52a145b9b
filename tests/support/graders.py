from pydantic import TypeAdapter

from core.graders import Answer, GraderSet
from core.protocol.tasks import Access
from core.spec.graders import Graders

GRADERS = TypeAdapter(Graders)


def grader_set(*graders, roots=(), model=None, endpoints=None, **options):
    access = Access(grader_roots=list(roots), judge_endpoints=endpoints or {})
    return GraderSet(GRADERS.validate_python(list(graders)), access, model, **options)


def score(grader, completion, **row):
    with grader_set(grader) as graders:
        return graders.grade([Answer(completion=completion, **row)]).rewards[0]


def rewards(graders, *completions, **row):
    return graders.grade([Answer(completion=text, **row) for text in completions]).rewards
