// A summary of a job's status and progress.
import { AliasBadges } from "../../components/alias-parts.js";
import { Action, LinkButton } from "../../components/buttons.js";
import { DataName, sourceOf } from "../../components/data-name.js";
import { Message, Notice, Prose } from "../../components/feedback.js";
import { Verdict } from "../../components/job-parts.js";
import { Facts, Meter } from "../../components/layout.js";
import {
  bytes,
  compact,
  count,
  duration,
  figure,
  fromNow,
  plural,
  words,
} from "../../lib/format.js";
import {
  answersRows,
  hasEnded,
  headline,
  isJudged,
  modelName,
  shortId,
  takesSteps,
  trains,
} from "../../lib/jobs.js";
import { href } from "../../lib/router.js";
import { mayChange, useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { fixLabel } from "../../lib/wording.js";
import { askForMoreTime } from "./controls.js";

const TRACKERS = { wandb: "W&B", mlflow: "MLflow", tensorboard: "TensorBoard" };

export function Labels({ job }) {
  const link = (key, value) =>
    key === "sweep"
      ? href("compare", { sweep: value })
      : href("jobs", { label: `${key}=${value}` });
  return html`
    <${AliasBadges} job=${job} />
    ${job.lineage.children.map(
      (id) => html`
        <a class="badge" href="#/jobs/${id}">used by ${shortId(id)}</a>
      `,
    )}
    ${
      job.shared &&
      html`
        <span class="badge">Shared</span>
      `
    }
    ${Object.entries(job.metadata).map(
      ([key, value]) => html`
        <a class="badge" href=${link(key, value)}>${key}: ${value}</a>
      `,
    )}
    ${job.trackers
      .filter(({ url }) => /^https?:\/\//.test(url))
      .map(
        ({ type, url }) => html`
          <a class="badge" href=${url} target="_blank">in ${TRACKERS[type] ?? type}</a>
        `,
      )}
  `;
}

function TrackerFault({ type, status, error }) {
  const state = status === "failed" ? "has been given up" : "is being tried again";
  return html`
    <${Notice} tone="warn">Sending to ${TRACKERS[type] ?? type} ${state}: ${error}<//>
  `;
}

/** A time limit can be changed in the job itself. Any other fix needs a new job. */
function Failure({ job, reload }) {
  const { message, code, param, fixes = [] } = job.error;
  const isOwn = mayChange(useMe(), job);
  const clone = (fix) => html`
    <${LinkButton} href=${href("new", { clone: job.id, fix: JSON.stringify(fix) })}>
      ${fixLabel(fix)} in a clone
    <//>
  `;
  const moreTime = html`
    <${Action} run=${() => askForMoreTime(job, reload)}>Raise the limit and retry<//>
  `;
  return html`
    <${Notice} tone="bad">
      <${Message} text=${message} fixes=${fixes} />
      <div class="row fixes">${code === "time_limit" ? isOwn && moreTime : fixes.map(clone)}</div>
      <small>${[code, param].filter(Boolean).join(" · ")}</small>
    <//>
  `;
}

export function Summary({ job, reload }) {
  const { step, total_steps: total, stage } = job.progress;
  return html`
    ${
      job.error &&
      html`
        <${Failure} job=${job} reload=${reload} />
      `
    }
    ${
      job.queue &&
      html`
        <${Waiting} ...${job.queue} />
      `
    }
    ${job.trackers
      .filter(({ error }) => error)
      .map(
        (tracker) => html`
          <${TrackerFault} ...${tracker} />
        `,
      )}
    <section class="card stack summary" aria-label="Summary">
      <${Facts} items=${factsOf(job)} />
      ${
        !hasEnded(job) &&
        total > 0 &&
        html`
          <${Meter}
            share=${step / total}
            label=${words(stage ?? "steps")}
            tone=${job.status === "running" ? "tall" : "tall idle"}
          />
        `
      }
    </section>
  `;
}

function Waiting({ position, reason, estimated_start: start }) {
  return html`
    <${Notice}>
      ${position && `Number ${position} in the queue. `}
      <${Prose} text=${reason.message} />
      ${start && ` It should start ${fromNow(start)}.`}
    <//>
  `;
}

function factsOf(job) {
  const { progress, plan, spec } = job;
  const parent = job.lineage.dependencies.find(({ param }) => param === "model");
  const model = parent
    ? html`
        <a href="#/jobs/${parent.job_id}">${modelName(spec.model)}</a>
      `
    : html`
        <span title=${spec.model}>${modelName(spec.model).split("/").at(-1)}</span>
      `;
  const steps =
    count(progress.step) + (progress.total_steps ? ` of ${count(progress.total_steps)}` : "");
  const isTimed = takesSteps(progress.stage) && progress.seconds_left != null;
  const doing = isTimed
    ? `about ${duration(progress.seconds_left)} of ${progress.stage} left`
    : progress.stage && `${words(progress.stage)}…`;
  return [
    job.report &&
      isJudged(job) && [
        "Verdict",
        html`
          <${Verdict} verdict=${job.report.verdict} />
        `,
        job.report.caveat ? "by loss, but the answers are poor" : decidedBy(job.report),
      ],
    ["Model", model, plan && `${compact(plan.parameters)} parameters`],
    sourceOf(job) && [
      "Data",
      html`
        <${DataName} source=${sourceOf(job)} />
      `,
      plan && plural(plan.rows.used, "row"),
    ],
    trains(job) && ["Steps", steps, doing],
    answersRows(job) && ["Rows done", steps, doing],
    heldOut(job),
    progress.tokens_per_second != null && ["Tokens per second", count(progress.tokens_per_second)],
    [
      "Device time",
      duration(job.device_seconds),
      job.attempts > 1 && plural(job.attempts, "attempt"),
    ],
    ["Size", bytes(job.stored_bytes)],
  ];
}

const decidedBy = ({ decided_by: measure }) => measure && `by held-out ${measure}`;

function heldOut(job) {
  const measure = job.report?.decided_by;
  const change = measure === "loss" ? job.report.held_out : job.report?.measures[measure];
  if (change) {
    return [
      `Held-out ${measure}`,
      `${figure(change.before)} → ${figure(change.after)}`,
      `on ${plural(change.rows, "row")}`,
    ];
  }
  const latest = headline(job);
  return latest && [`Held-out ${latest.name}`, figure(latest.value), "when last measured"];
}
