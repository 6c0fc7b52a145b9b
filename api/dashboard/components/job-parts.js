// How a job looks in a list.
import { bytes, count, figure, NONE, words } from "../lib/format.js";
import { distinctTitle, headline, methodOf, modelName, takesSteps, titleOf } from "../lib/jobs.js";
import { html } from "../lib/ui.js";
import { DataName, sourceOf } from "./data-name.js";
import { Ago, Meter } from "./layout.js";
import { Tick } from "./selection.js";
import { Table } from "./table.js";

const TONES = { running: "live", succeeded: "good", failed: "bad", paused: "warn" };
const VERDICTS = { better: ["good", "Better"], worse: ["bad", "Worse"] };

export function Status({ job }) {
  const text = job.stopping ? (job.stopping === "pause" ? "pausing" : "yielding") : job.status;
  return html`
    <span class="badge dotted ${TONES[job.status] ?? ""}">${words(text)}</span>
  `;
}

export function Verdict({ verdict }) {
  const [tone, text] = VERDICTS[verdict] ?? ["", "No change shown"];
  return html`
    <span class="badge ${tone}">${text}</span>
  `;
}

export function JobLink({ job }) {
  return html`
    <a class="name" href="#/jobs/${job.id}">${titleOf(job)}</a>
  `;
}

export function Steps({ job }) {
  const { step, total_steps: total, stage } = job.progress;
  if (!total) return NONE;
  const isBetweenSteps = job.status === "running" && stage && !takesSteps(stage);
  return html`
    <div class="steps">
      <span>${isBetweenSteps ? `${words(stage)}…` : `${count(step)} / ${count(total)}`}</span>
      <${Meter}
        share=${step / total}
        label="Steps"
        tone=${job.status === "running" ? "" : "idle"}
      />
    </div>
  `;
}

function HeldOut({ job }) {
  const shown = headline(job);
  return shown
    ? html`
        <span>
          ${figure(shown.value)}
          <small>${shown.name}</small>
        </span>
      `
    : NONE;
}

export const PROGRESS_COLUMNS = [
  {
    title: "Status",
    cell: (job) => html`
      <${Status} job=${job} />
    `,
  },
  {
    title: "Steps",
    cell: (job) => html`
      <${Steps} job=${job} />
    `,
  },
];

/** With a `selection`, each job has a checkbox. */
export function JobTable({ jobs, selection }) {
  const name = (job, title = distinctTitle(job, jobs)) => html`
    <div class="lead">
      ${
        selection &&
        html`
          <${Tick} selection=${selection} row=${job} name=${title} />
        `
      }
      <div>
        <${JobLink} job=${{ id: job.id, name: title }} />
        <small>
          ${`${methodOf(job)} · ${modelName(job.spec.model)}`}
          ${
            sourceOf(job) &&
            html`
              ${" · "}
              <${DataName} source=${sourceOf(job)} />
            `
          }
        </small>
      </div>
    </div>
  `;
  const columns = [
    { title: "Job", kind: "main", cell: name },
    ...PROGRESS_COLUMNS,
    {
      title: "Last held out",
      kind: "number",
      cell: (job) => html`
        <${HeldOut} job=${job} />
      `,
    },
    { title: "Size", kind: "number", cell: (job) => bytes(job.stored_bytes) },
    { title: "Owner", cell: (job) => job.owner },
    {
      title: "Submitted",
      cell: (job) => html`
        <${Ago} time=${job.created_at} />
      `,
    },
  ];
  return html`
    <${Table} label="Jobs" columns=${columns} rows=${jobs} />
  `;
}
