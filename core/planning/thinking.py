"""Turns a chat template's thinking on for a job whose rows hold reasoning."""

import json
from collections.abc import Callable
from functools import wraps

from core.data.template import ThinkingIsOff
from core.folders import remove
from core.protocol.tasks import PlanTask
from core.spec.plan import Plan


def with_thinking_if_needed(make_plan: Callable[[PlanTask], Plan]) -> Callable[[PlanTask], Plan]:
    """Plans again with the template variable that the first row with reasoning was found to need.

    It becomes the export's default, so the model is asked at inference as it was in training.
    """

    @wraps(make_plan)
    def planned(task: PlanTask) -> Plan:
        try:
            return make_plan(task)
        except ThinkingIsOff as error:
            needed = error.arguments
        for path in task.output.iterdir() if task.output else []:
            remove(path)  # the tokens and images of the rows before that one
        arguments = (task.spec.get("chat_template_args") or {}) | needed
        spec = task.spec | {"chat_template_args": arguments}
        plan = make_plan(task.model_copy(update={"spec": spec}))
        plan.warnings.insert(
            0,
            "The rows hold reasoning, which the chat template turns off by default, so the plan "
            f'sets "chat_template_args": {json.dumps(needed)}. The export keeps that setting.',
        )
        return plan

    return planned
