"""Calling the chat routes, as the OpenAI client does."""

import openai

from tests.support.serving import ASKED

GREEDY = {"messages": ASKED, "temperature": 0, "max_completion_tokens": 8, "logprobs": True}


def client_of(stack):
    key = stack.http.headers["authorization"].removeprefix("Bearer ")
    return openai.OpenAI(
        base_url=f"{stack.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def chat(stack, model, **fields):
    return client_of(stack).chat.completions.create(model=str(model), **GREEDY | fields)


def said(answer):
    [choice] = answer.choices
    return choice.message.content, [token.logprob for token in choice.logprobs.content]
