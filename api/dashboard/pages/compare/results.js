// The jobs' held-out figures, ranked, and the reasons why they may not compare.
import { Swatch } from "../../charts/chart.js";
import { IconAction, Segments } from "../../components/buttons.js";
import { Notice } from "../../components/feedback.js";
import { JobLink, PROGRESS_COLUMNS, Verdict } from "../../components/job-parts.js";
import { Card } from "../../components/layout.js";
import { Table } from "../../components/table.js";
import { duration, figure, NONE, words } from "../../lib/format.js";
import { hasEnded, isJudged, titleOf } from "../../lib/jobs.js";
import { html, useState } from "../../lib/ui.js";

const MEASURES = ["loss", "accuracy", "reward", "grade"];
const OTHER_ROWS =
  "These jobs hold out different rows, so their held-out figures do not compare. " +
  "To rank them, evaluate each on one file.";
const OTHER_TOKENIZERS =
  "These jobs have different tokenizers. A loss is a mean over tokens, so theirs do not compare. " +
  "To rank them, evaluate each with the same graders.";
const OTHER_ALGORITHMS = "These jobs use different algorithms, whose losses do not compare.";
const OTHER_ENVIRONMENTS = "These jobs have different environments, so rewards do not compare.";
const OTHER_GRADERS = "These jobs have different graders, so their scores do not compare.";

/**
 * Returns a key for the rows that a job was measured on. It uses the data's hash, as a file may be
 * uploaded twice, and the seed if the rows were sampled.
 */
function heldOutRowsOf({ plan, spec: { data, training, evaluation } }) {
  const { eval: given, train } = plan.data_sha256;
  const measured = Math.min(plan.rows.eval, evaluation.max_rows ?? Infinity);
  const areDrawn = !given || measured < plan.rows.eval;
  const parts = [data.eval ?? data.train]
    .flat()
    .map((source) => [source?.max_rows ?? data.max_rows, source?.sheet ?? data.sheet]);
  return JSON.stringify([given ?? train, parts, measured, areDrawn && training.seed]);
}

const differ = (jobs, keyOf) => new Set(jobs.map((job) => JSON.stringify(keyOf(job)))).size > 1;

/** Older plans have no tokenizer checksum, so they are compared by their starting model. */
function haveOtherTokenizers(jobs) {
  return jobs.every(({ plan }) => plan.tokenizer_sha256)
    ? differ(jobs, ({ plan }) => plan.tokenizer_sha256)
    : differ(jobs, ({ plan: { start } }) => (start.origin ?? start.base).name);
}

/** Every warning that applies, each with the measures that it spoils. */
function doubtsAbout(jobs) {
  const planned = jobs.filter(({ plan }) => plan?.rows.eval > 0);
  const having = (measure) => planned.filter((job) => resultOf(job, measure) != null);
  const objective = ({ spec: { algorithm } }) => algorithm.objective ?? algorithm;
  return [
    differ(planned, heldOutRowsOf) && [OTHER_ROWS, MEASURES],
    haveOtherTokenizers(planned) && [OTHER_TOKENIZERS, ["loss"]],
    differ(having("loss"), (job) => objective(job).name) && [OTHER_ALGORITHMS, ["loss"]],
    differ(having("reward"), (job) => objective(job).graders) && [OTHER_GRADERS, ["reward"]],
    differ(having("reward"), (job) => objective(job).environment ?? null) && [
      OTHER_ENVIRONMENTS,
      ["reward"],
    ],
    differ(having("grade"), ({ spec }) => spec.evaluation.graders) && [OTHER_GRADERS, ["grade"]],
  ].filter(Boolean);
}

/** Best first, and those without a figure last. Only a loss is better when it is lower. */
function ranked(jobs, measure) {
  const sign = measure === "loss" ? 1 : -1;
  const rank = (job) => sign * (resultOf(job, measure) ?? sign * Number.MAX_VALUE);
  return jobs.toSorted((a, b) => rank(a) - rank(b));
}

function useRanking(jobs) {
  const [chosen, choose] = useState();
  const measures = MEASURES.filter((name) => jobs.some((job) => resultOf(job, name) != null));
  const deciding = jobs
    .map(({ report }) => report?.decided_by)
    .find((name) => measures.includes(name));
  const by = measures.includes(chosen) ? chosen : (deciding ?? measures.at(-1));
  const rows = ranked(jobs, by);
  const doubts = doubtsAbout(jobs);
  const figures = rows.map((job) => resultOf(job, by));
  const canTell = figures[1] != null && !doubts.some(([, spoilt]) => spoilt.includes(by));
  const isBest = (job) => canTell && resultOf(job, by) === figures[0];
  return {
    measures,
    by,
    choose,
    rows,
    isBest,
    warnings: [...new Set(doubts.map(([text]) => text))],
  };
}

function resultOf({ progress, report }, measure) {
  const change = measure === "loss" ? report?.held_out : report?.measures[measure];
  return change?.after ?? progress[`eval_${measure}`];
}

export function Results({ jobs, labels, onRemove }) {
  const { measures, by, choose, rows, isBest, warnings } = useRanking(jobs);
  const best = jobs.every(hasEnded) ? "Best" : "Best so far";
  const name = (job, index = jobs.indexOf(job)) => html`
    <div class="lead">
      <${Swatch} colour=${index} />
      <${JobLink} job=${{ id: job.id, name: labels[index] }} />
      ${
        isBest(job) &&
        html`
          <span class="badge good dotted">${best}</span>
        `
      }
    </div>
  `;
  const measure = (name) => ({
    title: `Held-out ${name}`,
    kind: "number",
    cell: (job) => figure(resultOf(job, name)),
  });
  const drop = (job) => html`
    <${IconAction} icon="close" label="Leave out ${titleOf(job)}" run=${() => onRemove(job.id)} />
  `;
  const columns = [
    { title: "Job", kind: "main", cell: name },
    ...PROGRESS_COLUMNS,
    ...measures.map(measure),
    {
      title: "Verdict",
      cell: (job) =>
        job.report && isJudged(job)
          ? html`
              <${Verdict} verdict=${job.report.verdict} />
              ${
                job.report.caveat &&
                html`
                  <small title=${job.report.caveat}>with poor answers</small>
                `
              }
            `
          : NONE,
    },
    { title: "Device time", kind: "number", cell: (job) => duration(job.device_seconds) },
    { title: "Actions", kind: "actions", cell: drop },
  ];
  const options = Object.fromEntries(measures.map((name) => [name, words(name)]));
  const sorter =
    measures.length > 1 &&
    html`
      <${Segments} label="Sort by" options=${options} value=${by} onChange=${choose} />
    `;
  return html`
    ${warnings.map(
      (text) => html`
        <${Notice} tone="warn">${text}<//>
      `,
    )}
    <${Card} title=${by ? `Results, by held-out ${by}` : "Results"} actions=${sorter}>
      <${Table} label="Results" columns=${columns} rows=${rows} />
    <//>
  `;
}
