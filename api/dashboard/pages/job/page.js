import { Board } from "../../charts/board.js";
import { Copy } from "../../components/buttons.js";
import { Empty, Loaded } from "../../components/feedback.js";
import { Status } from "../../components/job-parts.js";
import { Ago, Card, PageHeader } from "../../components/layout.js";
import { Plan } from "../../components/plan.js";
import { get } from "../../lib/api.js";
import { answersRows, hasEnded, makesModel, methodOf, titleOf, trains } from "../../lib/jobs.js";
import { useResource } from "../../lib/resource.js";
import { href } from "../../lib/router.js";
import { html } from "../../lib/ui.js";
import { Checkpoints } from "./checkpoints.js";
import { Controls } from "./controls.js";
import { Downloads } from "./downloads.js";
import { Events } from "./events.js";
import { Log } from "./log.js";
import { Predictions } from "./predictions.js";
import { Report } from "./report.js";
import { Samples } from "./samples.js";
import { Spec } from "./spec.js";
import { Labels, Summary } from "./summary.js";

const TABS = [
  { name: "curves", label: "Curves", View: Curves, applies: trains },
  { name: "predictions", label: "Predictions", View: Predictions, applies: answersRows },
  { name: "report", label: "Report", View: Report, applies: (job) => !answersRows(job) },
  {
    name: "samples",
    label: "Samples",
    View: Samples,
    applies: (job) => "graders" in job.spec.algorithm,
  },
  { name: "downloads", label: "Downloads", View: Downloads, applies: makesModel },
  { name: "checkpoints", label: "Checkpoints", View: Checkpoints, applies: trains },
  { name: "events", label: "Events", View: Events },
  { name: "log", label: "Log", View: Log },
  { name: "plan", label: "Plan", View: JobPlan },
  { name: "spec", label: "Spec", View: Spec },
];

async function loadJob(id, signal, before) {
  const job = await get(`jobs/${id}`, { signal });
  if (job.status !== "succeeded") return job;
  return { ...job, report: before?.report ?? (await get(`jobs/${job.id}/report`, { signal })) };
}

export function JobPage({ id, query }) {
  const load = (signal, before) => loadJob(encodeURIComponent(id), signal, before);
  const job = useResource(load, [id], { every: (job) => (hasEnded(job) ? 20 : 1.5) });
  if (job.error?.status === 404) {
    return html`
      <${Empty} title="There is no such job">It was deleted, or is not shared with you.<//>
    `;
  }
  return html`
    <${Loaded} resource=${job}>
      ${(data) => html`
        <${Job} job=${data} tab=${query.get("tab")} reload=${job.reload} />
      `}
    <//>
  `;
}

function Job({ job, tab, reload }) {
  const tabs = TABS.filter(({ applies }) => applies?.(job) ?? true);
  const current = tabs.find(({ name }) => name === tab) ?? tabs[0];
  const subtitle = html`
    <span>${methodOf(job)}</span>
    <span>${job.owner}</span>
    <${Ago} time=${job.created_at} />
    <span class="row tight">
      <code>${job.id}</code>
      <${Copy} text=${job.id} label="Copy the id" />
    </span>
    <${Labels} job=${job} />
  `;
  return html`
    <${PageHeader}
      title=${titleOf(job)}
      badge=${html`
        <${Status} job=${job} />
      `}
      subtitle=${subtitle}
    >
      <${Controls} job=${job} reload=${reload} />
    <//>
    <div class="stack">
      <${Summary} job=${job} reload=${reload} />
      <nav class="tabs" aria-label="Parts of the job">
        ${tabs.map(
          ({ name, label }) => html`
            <a
              key=${name}
              href=${href(`jobs/${job.id}`, { tab: name })}
              aria-current=${name === current.name ? "page" : undefined}
            >
              ${label}
            </a>
          `,
        )}
      </nav>
      <${current.View} job=${job} />
    </div>
  `;
}

function Curves({ job }) {
  return html`
    <${Board} jobs=${[job]} />
  `;
}

function JobPlan({ job }) {
  const { plan } = job;
  return html`
    <${Card} title=${trains(job) ? "What it trains on" : "What it runs on"}>
      ${
        plan
          ? html`
              <${Plan} plan=${plan} />
            `
          : html`
              <${Empty} title="The job has no plan" />
            `
      }
    <//>
  `;
}
