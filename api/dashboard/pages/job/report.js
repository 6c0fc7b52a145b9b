// Whether the job helped, and the evidence.
import { Action } from "../../components/buttons.js";
import { Empty, Message, Notice, Prose } from "../../components/feedback.js";
import { Verdict } from "../../components/job-parts.js";
import { LabelResults } from "../../components/labels.js";
import { Card } from "../../components/layout.js";
import { Scores } from "../../components/plan.js";
import { changesBySource } from "../../components/sources.js";
import { Table } from "../../components/table.js";
import { post } from "../../lib/api.js";
import { count, figure, NONE, signed, words } from "../../lib/format.js";
import { isJudged, trains } from "../../lib/jobs.js";
import { go } from "../../lib/router.js";
import { html } from "../../lib/ui.js";

const FINDINGS = {
  better: ["good", "The model got better"],
  worse: ["bad", "The model got worse"],
  not_shown: ["info", "No change is shown"],
};
const MEASURES = {
  stopped: "Answers that end by themselves",
  macro_f1: "Macro F1",
  agreement: "Agreement with the teacher",
  json_valid: "Valid JSON",
  json_equal: "Equal JSON",
  right_arguments: "Right function and arguments",
};

export function Report({ job }) {
  const { report } = job;
  if (!report)
    return html`
      <${Card}><${Empty} title="No report">A job has one once it has succeeded.<//><//>
    `;
  const again = async () => go(`jobs/${(await post(`jobs/${job.id}/evaluate`, {})).id}`);
  const changes = changesIn(report);
  return html`
    ${
      isJudged(job) &&
      html`
        <${Finding} report=${report} />
      `
    }
    ${report.next_steps.map(
      ({ message, fixes }) => html`
        <${Notice}>
          <strong>What to try next</strong>
          <${Message} text=${message} fixes=${fixes} />
        <//>
      `,
    )}
    ${
      report.error &&
      html`
        <${Notice} tone="warn">
          <${Message} text=${`The evaluation failed: ${report.error.message}`} />
          ${
            trains(job) &&
            html`
              <${Action} class="link" run=${again}>Evaluate again<//>
            `
          }
        <//>
      `
    }
    ${report.notes.map(
      (text) => html`
        <${Notice}><${Prose} text=${text} /><//>
      `,
    )}
    ${
      changes.length > 0 &&
      html`
        <${Changes} changes=${changes} />
      `
    }
    ${
      report.labels?.length > 0 &&
      html`
        <${Card} title="Each label, the lowest F1 first">
          <${LabelResults} labels=${report.labels} />
        <//>
      `
    }
    ${
      report.answers.length > 0 &&
      html`
        <${Card} title="Answers to held-out prompts">
          <div class="stack wide">
            ${report.answers.map(
              (answer) => html`
                <${SideBySide} ...${answer} />
              `,
            )}
          </div>
        <//>
      `
    }
    ${
      report.checks.length > 0 &&
      html`
        <${Checks} checks=${report.checks} />
      `
    }
  `;
}

function Finding({ report }) {
  const [tone, finding] = FINDINGS[report.verdict];
  return html`
    <${Notice} tone=${report.caveat ? "warn" : tone}>
      <strong>${finding}${report.decided_by && `, going by held-out ${report.decided_by}`}.</strong>
      ${
        report.caveat &&
        html`
          <p>${report.caveat}</p>
        `
      }
      ${
        report.compared &&
        html`
          <small>Before: ${report.compared.before}. After: ${report.compared.after}.</small>
        `
      }
    <//>
  `;
}

function changesIn(report) {
  const all = [
    ["Held-out loss", report.held_out],
    ["Perplexity", report.perplexity],
    ...Object.entries(report.measures).map(([name, change]) => [
      MEASURES[name] ?? words(name),
      change,
    ]),
    ["Loss on general text", report.general_text],
    ...changesBySource(report, (name) => MEASURES[name] ?? words(name)),
  ];
  return all.filter(([, change]) => change).map(([id, change]) => ({ id, ...change }));
}

function Changes({ changes }) {
  const number = (title, value) => ({ title, kind: "number", cell: value });
  const columns = [
    {
      title: "Measure",
      kind: "main",
      cell: ({ id }) => html`
        <span class="name">${id}</span>
      `,
    },
    number("Before", ({ before }) => figure(before)),
    number("After", ({ after }) => figure(after)),
    number("Change", ({ before, after }) => signed(after - before)),
    {
      title: "95% interval",
      cell: (change) => html`
        <${Interval} ...${change} />
      `,
    },
    number("Rows", ({ rows }) => count(rows)),
    {
      title: "Verdict",
      cell: ({ verdict }) =>
        verdict
          ? html`
              <${Verdict} verdict=${verdict} />
            `
          : NONE,
    },
  ];
  return html`
    <${Card} title="Before and after">
      <${Table} label="Measures" columns=${columns} rows=${changes} />
    <//>
  `;
}

/** Draws the confidence interval on its own scale, centred on no change. */
function Interval({ before, after, change_low: low, change_high: high, verdict }) {
  const reach = Math.max(Math.abs(low), Math.abs(high), Math.abs(after - before)) || 1;
  const x = (change) => 50 + (45 * change) / reach;
  return html`
    <span class="interval ${verdict}">
      <svg viewBox="0 0 100 16" aria-hidden="true">
        <path class="zero" d="M50 0v16M0 8h100" />
        <path d="M${x(low)} 8H${x(high)}" />
        <circle cx=${x(after - before)} cy="8" r="3.5" />
      </svg>
      ${signed(low)} to ${signed(high)}
    </span>
  `;
}

function SideBySide({ line, source_name: source, prompt, reference, before, after }) {
  const answer = (title, side, { text, stopped, scores }) => html`
    <div class="answer ${side}">
      <div class="row spread">
        <h3>${title}</h3>
        <${Scores} scores=${scores} />
      </div>
      <p class="verbatim">${text}</p>
      ${
        !stopped &&
        html`
          <small>Cut off at the most tokens.</small>
        `
      }
    </div>
  `;
  return html`
    <div class="stack tight">
      <div>
        <small>Line ${line}${source && ` of ${source}`}</small>
        <p class="verbatim name">${prompt}</p>
        ${
          reference != null &&
          html`
            <small class="verbatim">Reference: ${reference}</small>
          `
        }
      </div>
      <div class="pair">${answer("Before", "base", before)}${answer("After", "tuned", after)}</div>
    </div>
  `;
}

function Checks({ checks }) {
  const outcome = ({ conclusive }) =>
    conclusive
      ? html`
          <span class="badge good">Passed</span>
        `
      : html`
          <span class="badge warn">Inconclusive: the model barely moved</span>
        `;
  const columns = [
    {
      title: "Export",
      kind: "main",
      cell: ({ artifact }) => html`
        <span class="name">${artifact}</span>
      `,
    },
    {
      title: "KL from the trained model",
      kind: "number",
      cell: (check) => figure(check.kl_export),
    },
    { title: "Allowed", kind: "number", cell: (check) => figure(check.threshold) },
    { title: "KL of the starting model", kind: "number", cell: (check) => figure(check.kl_start) },
    {
      title: "Fine-tune that survived",
      kind: "number",
      cell: ({ survived }) => (survived == null ? NONE : `${(100 * survived).toFixed(1)}%`),
    },
    { title: "Check", cell: outcome },
  ];
  return html`
    <${Card} title="Each export, reloaded and checked">
      <${Table}
        label="Checks"
        columns=${columns}
        rows=${checks}
        keyOf=${(check) => check.artifact}
      />
    <//>
    ${checks.map(
      ({ warning }) =>
        warning &&
        html`
          <${Notice} tone="warn"><${Prose} text=${warning} /><//>
        `,
    )}
    ${checks.map(
      ({ gguf }) =>
        gguf &&
        html`
          <${InLlamaCpp} ...${gguf} />
        `,
    )}
  `;
}

function InLlamaCpp({ file, llama_cpp, rows, conversations, stop_tokens, kl_unquantized, notes }) {
  const found = [
    `In llama.cpp ${llama_cpp}, ${count(rows)} rows got the same token ids as in training, and ` +
      `${count(conversations)} conversations the same prompt. It stops on ${stop_tokens.join(" ")}.`,
    kl_unquantized != null &&
      `Before quantisation its KL was ${figure(kl_unquantized)}. The limit applies to that.`,
    ...notes,
  ];
  return html`
    <${Card} title=${file}>
      <div class="stack tight">
        ${found.filter(Boolean).map(
          (text) => html`
            <p>${text}</p>
          `,
        )}
      </div>
    <//>
  `;
}
