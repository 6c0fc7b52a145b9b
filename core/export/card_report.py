"""The report, as a section of the model card."""

import html
import re
from collections.abc import Iterator

from core.spec.report import Report

SHOWN_ANSWERS, SHOWN_CHARACTERS = 5, 300
SHOWN_LABELS = 100


def evaluation_section(report: Report) -> str:
    """Returns Markdown that starts with a blank line, or nothing if nothing was measured."""
    sections = (_summary, _figures, _remarks, _labels, _answers)
    parts = ["\n".join(section(report)) for section in sections]
    body = "\n\n".join(filter(None, parts))
    return body and f"\n## Evaluation\n\n{body}\n"


def as_text(text: str) -> str:
    """Escapes users' text, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]|#!])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def _summary(report: Report) -> Iterator[str]:
    if report.compared:
        by = f", by {report.decided_by}" if report.decided_by else ""
        verdict = report.verdict.replace("_", " ")
        yield f"Against {as_text(report.compared.before)}: **{verdict}**{by}."
    if report.caveat:
        yield f"**{as_text(report.caveat)}**"


def _figures(report: Report) -> Iterator[str]:
    figures = {
        "loss": report.held_out,
        "perplexity": report.perplexity,
        **report.measures,
        "loss on general text": report.general_text,
    }
    for source in report.sources if len(report.sources) > 1 else []:
        own = {"loss": source.held_out, **source.measures}
        figures |= {f"{source.name}: {name}": change for name, change in own.items()}
    if any(figures.values()):
        yield "| Held out | Examples | Before | After | Change, 95% interval | |"
        yield "|---|---|---|---|---|---|"
    for name, change in figures.items():
        if change:
            yield (
                f"| {as_text(name)} | {change.rows} | {change.before:.4g} | {change.after:.4g} | "
                f"{change.change_low:+.4g} to {change.change_high:+.4g} | "
                f"{(change.verdict or '').replace('_', ' ')} |"
            )


def _remarks(report: Report) -> Iterator[str]:
    if report.error:
        yield f"- The evaluation failed: {as_text(report.error.message)}"
    yield from (f"- {as_text(note)}" for note in report.notes)
    yield from (f"- What to try next: {as_text(step.message)}" for step in report.next_steps)


def _labels(report: Report) -> Iterator[str]:
    if report.labels:
        yield "| Label, the lowest F1 first | Examples | Precision | Recall | F1 | Mistaken for |"
        yield "|---|---|---|---|---|---|"
    for each in report.labels[:SHOWN_LABELS]:
        shares = " | ".join(f"{share:.3f}" for share in (each.precision, each.recall, each.f1))
        mistake = as_text(each.mistaken_for or "")
        yield f"| {as_text(each.name)} | {each.rows} | {shares} | {mistake} |"


def _answers(report: Report) -> Iterator[str]:
    if report.answers:
        yield "| Prompt | Reference | Before | After |\n|---|---|---|---|"
    for pair in report.answers[:SHOWN_ANSWERS]:
        texts = (pair.prompt, pair.reference or "", pair.before.text, pair.after.text)
        cut = (text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS) for text in texts)
        yield f"| {' | '.join(map(as_text, cut))} |"
