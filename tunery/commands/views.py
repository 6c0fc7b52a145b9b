"""Prints plans, jobs and reports for people."""

import json
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from tunery.commands import label_views, output, sources, tables
from tunery.commands.base import is_sweep_id
from tunery.commands.output import Styled, coloured, figure, safe, say, size, styled
from tunery.commands.wording import as_commands, with_flags

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Change, ExportCheck, Job, Plan, PreviewRow, Report

SPAN_CHARACTERS = 600


def show_plans(plans: "dict[str, Plan]", rows: int) -> None:
    """Prints the first plan in full. For a sweep, it adds a line for each plan, by label."""
    label, first = next(iter(plans.items()))
    tables.fields({"Plan of": label} | _summary(first))
    sources.show_planned(first)
    if first.steps and first.lora and (reasons := first.lora.model_dump().get("not_adapted")):
        say(styled("Not adapted: ", bold=True), _by_reason(reasons))  # a table would cut it short
    if any(span.trained for row in first.preview[:rows] for span in row.spans):
        say()
        say("Tokens between ", _trained(" and "), f" are {_use_of(first)}.")
    for row in first.preview[:rows]:
        say()
        _show_row(row)
    if len(plans) > 1:
        say()
        tables.table(
            ["JOB", "STEPS", "TRAINED TOKENS", "MEMORY"],
            ([k, p.steps, f"{p.tokens.trained:,}", size(p.memory_bytes)] for k, p in plans.items()),
        )
    for index, warning in enumerate(warnings_of(plans)):
        if not index:
            say()
        say(styled("Warning: ", fg="yellow"), warning)


def warnings_of(plans: "dict[str, Plan]") -> list[str]:
    labels: dict[str, list[str]] = {}
    for label, plan in plans.items():
        left_out = [
            f"Left out of {each.source_name or f'data.{each.source}'}, "
            f"at line {', '.join(map(str, each.lines[:5]))}"
            f"{f' and {each.rows - 5:,} more' * (each.rows > 5)}: {each.reason}"
            for each in plan.rejections
        ]
        fixes = [fix.model_dump() for fix in plan.fixes]
        for warning in [*plan.warnings, *left_out]:
            labels.setdefault(with_flags(warning, fixes), []).append(label)
    return [w if len(of) >= len(plans) else f"{w} ({'; '.join(of)})" for w, of in labels.items()]


def _failure(job: "Job") -> str:
    assert job.error
    fixes = [fix.model_dump() for fix in job.error.fixes]
    return with_flags(as_commands(job.error.message, job.id), fixes)


def _summary(plan: "Plan") -> dict[str, Any]:
    spec, rows, training = plan.spec, plan.rows, plan.spec["training"]
    weights, adapter = "all weights", plan.lora.model_dump() if plan.lora else {}
    if plan.lora and spec["lora"]:
        weights = f"LoRA of rank {spec['lora']['r']} on {len(plan.lora.modules)} modules"
    if adapter.get("expert_rank"):
        weights += f", and of rank {adapter['expert_rank']} on each routed expert"
    trained = f", of which {plan.tokens.trained:,} are {_use_of(plan)}" * bool(plan.tokens.trained)
    quantized = f", base in {spec['quantization']['method']}" if spec["quantization"] else ""
    summary = {
        "Model": f"{spec['model']} ({plan.parameters:,} parameters)",
        "Algorithm": spec["algorithm"]["name"],
        "Trains": plan.steps and f"{weights} ({plan.trainable_parameters:,} parameters)",
        "Rows": rows.read
        and f"{rows.read:,} read, {rows.rejected:,} rejected; {rows.train:,} to train on, "
        f"{rows.eval:,} held out ({', '.join(plan.shapes)})",
        "Labels": label_views.labels_of(plan),
        "Images": plan.images
        and f"{plan.images.count:,} in {plan.images.rows:,} rows, of up to "
        f"{plan.images.most_tokens:,} tokens each",
        "Tokens": plan.tokens.total
        and f"{plan.tokens.total:,}{trained}; the median row has {plan.lengths.p50:,}, "
        f"the longest {plan.lengths.max:,}",
        "Steps": plan.steps
        and f"{plan.steps:,} of {training['batch_size']} rows, at a learning rate of "
        f"{figure(training['learning_rate'])}",
        "Needs": f"{size(plan.memory_bytes)} on {plan.device.count} × {plan.device.kind} "
        f"({plan.dtype}{quantized}), and {size(plan.disk_bytes)} of disk",
        "Time": _time(plan),
        "Report": _measured(plan),
    }
    if plan.prediction:
        summary |= {
            "Trains": None,
            "Rows": f"{rows.read:,} read; {rows.used:,} to answer, of which "
            f"{plan.prediction.references:,} have a reference ({', '.join(plan.shapes)})",
            "Steps": None,
        }
    return summary


def _measured(plan: "Plan") -> str | None:
    if not (plan.evaluation and (kind := plan.evaluation.completion_kind)):
        return None
    shown = "JSON" if kind == "json" else kind.replace("_", " ")
    return f"{plan.evaluation.prompts:,} held-out answers, compared as {shown}"


def _time(plan: "Plan") -> str | None:
    if plan.estimated_seconds is None:
        return None
    is_corrected = plan.estimate_basis == "earlier_jobs"
    basis = "from earlier jobs here" if is_corrected else "a rough guess until a job has run here"
    return f"about {output.duration(plan.estimated_seconds)} ({basis})"


def _by_reason(reasons: dict[str, str]) -> str:
    """Returns the modules' own names, without their paths, grouped before each reason."""
    names: dict[str, dict[str, None]] = {}
    for path, reason in reasons.items():
        names.setdefault(reason, {})[path.rpartition("*.")[2]] = None
    return "; ".join(f"{', '.join(each)} ({reason})" for reason, each in names.items())


def _use_of(plan: "Plan") -> str:
    return "trained on" if plan.steps else "scored"


def _show_row(row: "PreviewRow") -> None:
    say(
        styled(
            f"Line {row.line}"
            + (f" of {row.source_name}" if row.source_name else "")
            + (f", {row.side}" if row.side else "")
            + (f", labelled {row.label}" if row.label else ""),
            bold=True,
        )
    )
    parts = []
    for span in row.spans:
        text, half = span.text, SPAN_CHARACTERS // 2
        if (hidden := len(text) - SPAN_CHARACTERS) > 50:
            text = f"{text[:half]} … {hidden:,} more characters … {text[-half:]}"
        # so that they cannot pass for our marks
        text = text.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
        parts.append(_trained(text) if span.trained else safe(text, keep="\n"))
    for line in "".join(parts).rstrip("\n").split("\n"):
        say("  ", Styled(line))


def _trained(text: str) -> Styled:
    """Marks trained text with brackets as well as colour, for pipes and colour-blind readers."""
    lines = f"⟦{text}⟧".split("\n")
    return Styled("\n".join(styled(line, fg="green", bold=True) for line in lines))


def state_of(job: "Job") -> str:
    """Returns the job's stage, or else its status."""
    if job.stopping:
        return f"stopping ({job.stopping})"
    return job.progress.stage or job.status


def steps_of(job: "Job") -> str | None:
    now = job.progress
    return f"{now.step}/{now.total_steps}" if now.total_steps else None


def measures_of(job: "Job") -> str:
    now = job.progress
    measures = {
        "loss": figure(now.loss),
        "held out": figure(now.eval_loss),
        "reward": figure(now.reward),
        "held-out reward": figure(now.eval_reward),
    }
    return ", ".join(f"{name} {value}" for name, value in measures.items() if value)


def sweep_of(jobs: "list[Job]") -> str | None:
    [sweep, *others] = {job.metadata.get("sweep") for job in jobs}
    return sweep if len(jobs) > 1 and not others else None


def handle_of(jobs: "list[Job]") -> str:
    """Returns what names these jobs on the command line: their sweep's id, or their own ids."""
    sweep = sweep_of(jobs)
    return sweep if sweep and is_sweep_id(sweep) else " ".join(job.id for job in jobs)


def page_of(client: "Client", jobs: "list[Job]") -> str:
    if sweep := sweep_of(jobs):
        return f"{client.url}/#/compare?sweep={quote(sweep, safe='')}"
    ids = ",".join(job.id for job in jobs)
    return f"{client.url}/#/compare?jobs={ids}" if len(jobs) > 1 else f"{client.url}/#/jobs/{ids}"


def group_of(client: "Client", jobs: "list[Job]") -> dict[str, Any]:
    return {"object": "sweep", "id": sweep_of(jobs), "url": page_of(client, jobs), "jobs": jobs}


def figures_of(report: "Report") -> "dict[str, Change]":
    figures = {"loss": report.held_out, "perplexity": report.perplexity, **report.measures}
    figures["general text loss"] = report.general_text
    return {name: change for name, change in figures.items() if change}


def verdict_of(verdict: str | None) -> Styled | None:
    return coloured(verdict.replace("_", " ")) if verdict else None


def show_report(report: "Report", answers: int) -> None:
    verdict = "no change shown" if report.verdict == "not_shown" else report.verdict
    why = f", by the held-out {report.decided_by}" if report.decided_by else ""
    say(styled("Verdict: ", bold=True), coloured(verdict), why)
    if report.caveat:
        say(styled(report.caveat, bold=True))
    if figures := figures_of(report) | sources.figures_of(report):
        say()
        tables.table(
            ["FIGURE", "BEFORE", "AFTER", "CHANGE, 95% INTERVAL", "ROWS", "VERDICT"],
            ([name, *_cells(change)] for name, change in figures.items()),
        )
    label_views.show_label_results(report)
    for pair in report.answers[:answers]:
        say()
        texts = {"Prompt": pair.prompt, "Wanted": pair.reference}
        tables.fields(texts | {"Before": pair.before.text or " ", "After": pair.after.text or " "})
    remarks = [
        "What to try next: " + with_flags(step.message, [fix.model_dump() for fix in step.fixes])
        for step in report.next_steps
    ]
    remarks += [*report.notes, *(line for each in report.checks for line in _check(each))]
    remarks += [f"The evaluation failed: {report.error.message}"] if report.error else []
    for line in ["", *remarks] if remarks else []:
        say(line)


def _cells(change: "Change") -> list[Any]:
    interval = f"{change.change_low:+.3g} to {change.change_high:+.3g}"
    ends = map(figure, (change.before, change.after))
    return [*ends, interval, change.rows, verdict_of(change.verdict)]


def _check(check: "ExportCheck") -> list[str]:
    doubt = "" if check.conclusive else ", but the model barely moved"
    line = f"The export `{check.artifact}` was reloaded, and matches the trained model{doubt}."
    if gguf := check.gguf:
        line = (
            f"The export `gguf` ({gguf.quantization}) ran in llama.cpp with the job's tokens, "
            f"template and stop token, {check.kl_export:.2g} nats from the trained model{doubt}."
        )
    if check.warning:
        line += f" Warning: {check.warning}"
    elif check.survived is not None:
        line += f" {check.survived:.1%} of the fine-tune survived."
    return [line, *(f"  {note}" for note in (gguf.notes if gguf else []))]


def show_comparison(client: "Client", jobs: "list[Job]", reports: "dict[str, Report]") -> None:
    rows = ([job.id, job.name, *_outcome(job, reports.get(job.id))] for job in jobs)
    tables.table(["JOB", "NAME", "BEFORE", "AFTER", "OUTCOME"], rows, spare=["BEFORE"])
    say()
    say(f"Compare their curves: {page_of(client, jobs)}")


def _outcome(job: "Job", report: "Report | None") -> list[str | None]:
    """Returns the deciding held-out figure before and after, and the verdict or else the status."""
    if report is None:
        return [None, None, coloured(job.status)]
    if not (change := figures_of(report).get(report.decided_by or "")):
        return [None, None, verdict_of(report.verdict)]
    ends = [f"{report.decided_by} {figure(end)}" for end in (change.before, change.after)]
    verdict = verdict_of(report.verdict)
    return [*ends, Styled(f"{verdict}, with poor answers") if report.caveat else verdict]


def show_job(client: "Client", job: "Job") -> None:
    now = job.progress
    tables.fields(
        {
            "Job": job.id,
            "Name": job.name,
            "Status": Styled(coloured(job.status) + safe(_detail(job))),
            "Error": job.error and f"{_failure(job)} ({job.error.code})",
            "Model": job.spec["model"],
            "Algorithm": job.spec["algorithm"]["name"],
            "Step": ", ".join(filter(None, [steps_of(job), measures_of(job)])),
            "Time left": now.seconds_left and output.duration(now.seconds_left),
            "Owner": job.owner + ", shared with the team" * job.shared,
            "Labels": job.metadata and json.dumps(job.metadata, ensure_ascii=False),
            "Submitted": output.when(job.created_at),
            "Ended": output.when(job.finished_at),
            "Device time": job.device_seconds and output.duration(job.device_seconds),
            "Stored": job.stored_bytes and size(job.stored_bytes),
            "Page": page_of(client, [job]),
        }
    )


def _detail(job: "Job") -> str:
    if job.queue:
        return f": {job.queue.reason.message}"
    return "" if state_of(job) == job.status else f": {state_of(job)}"
