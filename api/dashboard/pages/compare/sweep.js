// The ranking of a sweep that the service runs: its trials, its winner, and what it found.
import { Swatch } from "../../charts/chart.js";
import { Action } from "../../components/buttons.js";
import { confirmDanger } from "../../components/dialog.js";
import { Notice } from "../../components/feedback.js";
import { JobLink, Status, Steps } from "../../components/job-parts.js";
import { Card } from "../../components/layout.js";
import { Table } from "../../components/table.js";
import { get, post } from "../../lib/api.js";
import { count, figure, NONE, percent, words } from "../../lib/format.js";
import { useResource } from "../../lib/resource.js";
import { html } from "../../lib/ui.js";

/** Returns the sweep, or nothing if `id` is only a label on jobs, or the sweep is someone else's. */
export function useSweep(id) {
  const load = async (signal) =>
    /^sweep-[0-9a-f]{24}$/.test(id) ? get(`sweeps/${id}`, { signal }) : null;
  return useResource(load, [id], { every: (sweep) => (sweep?.status === "running" ? 3 : 0) }).data;
}

export function Ranking({ sweep, jobs, labels }) {
  const rows = sweep.trials
    .map((trial) => ({ ...jobs.find(({ id }) => id === trial.id), trial }))
    .filter(({ id }) => id);
  const name = ({ id }, index = jobs.findIndex((job) => job.id === id)) => html`
    <div class="lead">
      <${Swatch} colour=${index} />
      <${JobLink} job=${{ id, name: labels[index] }} />
    </div>
  `;
  const round = ({ share }, index) => ({
    title: `${words(sweep.metric)} at ${percent(share)}`,
    kind: "number",
    cell: ({ trial }) => figure(trial.scores[index]?.value),
  });
  const columns = [
    { title: "Trial", kind: "main", cell: (row) => name(row) },
    { title: "Outcome", cell: outcome },
    {
      title: "Steps",
      cell: (job) => html`
        <${Steps} job=${job} />
      `,
    },
    !("training.learning_rate" in sweep.grid) && {
      title: "Learning rate",
      kind: "number",
      cell: ({ trial }) => trial.learning_rate?.toExponential(1) ?? NONE,
    },
    ...sweep.rounds.map(round),
  ];
  return html`
    ${[sweep.error, ...sweep.findings].filter(Boolean).map(
      ({ message }) => html`
        <${Notice} tone="warn">${message}<//>
      `,
    )}
    <${Card} title="Ranking, by held-out ${sweep.metric}" actions=${cancelButton(sweep)}>
      <${Table} label="Ranking" columns=${columns} rows=${rows} />
      <small>
        The worse trials stop after each round, and only the winner is exported. Steps so far:
        ${" "}${count(sweep.steps_trained)} of the full grid's ${count(sweep.full_grid_steps)}.
      </small>
    <//>
  `;
}

function outcome(job) {
  if (job.trial.outcome === "stopped") return "Stopped";
  return job.trial.outcome === "won"
    ? html`
        <span class="badge good dotted">Best</span>
      `
    : html`
        <${Status} job=${job} />
      `;
}

function cancelButton(sweep) {
  const cancel = () =>
    confirmDanger(
      "Cancel this sweep?",
      "Its trials stop at once, and none is exported. Their checkpoints stay.",
      "Cancel the sweep",
      () => post(`sweeps/${sweep.id}/cancel`),
    );
  return (
    sweep.status === "running" &&
    html`
      <${Action} icon="close" run=${cancel}>Cancel<//>
    `
  );
}
