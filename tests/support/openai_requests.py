"""Requests for the OpenAI-compatible fine-tuning routes."""

CHECK = {
    "type": "string_check",
    "name": "city",
    "input": "{{sample.output_json.city}}",
    "reference": "{{ item.truth.city }}",
    "operation": "eq",
}
NEAR = {
    "type": "text_similarity",
    "name": "near",
    "input": "{{ sample.output_json.why }}",
    "reference": "{{item.why[0]}}",
    "evaluation_metric": "rouge_1",
    "pass_threshold": 0.9,
}
MULTI = {"type": "multi", "graders": {"name": CHECK, "b": NEAR}, "calculate_output": "name + b / 2"}


def reinforcement(grader=CHECK, **fields):
    return {"method": {"type": "reinforcement", "reinforcement": {"grader": grader, **fields}}}
