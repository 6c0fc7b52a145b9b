"""How a model writes a completion: its reasoning, its text and its tool calls.

The `probing` modules read the format from a chat template. The others split text by that format,
and import no tokenizer, so that a grader's process starts quickly.
"""
