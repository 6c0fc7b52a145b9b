// What a predict job has written: its totals, its confusions, and its rows a page at a time.
import { Action, LinkButton, Segments } from "../../components/buttons.js";
import { Empty, Loaded } from "../../components/feedback.js";
import { Attachments } from "../../components/images.js";
import { Card, Facts } from "../../components/layout.js";
import { Scores } from "../../components/plan.js";
import { Pager, Table, usePages } from "../../components/table.js";
import { get } from "../../lib/api.js";
import { count, figure, percent, plural } from "../../lib/format.js";
import { useResource } from "../../lib/resource.js";
import { href } from "../../lib/router.js";
import { downloadArtifact } from "../../lib/saving.js";
import { html, useState } from "../../lib/ui.js";

const ROWS_PER_PAGE = 20;

export function Predictions({ job }) {
  if (job.status === "succeeded") {
    return html`
      <${Finished} job=${job} />
    `;
  }
  return html`
    <${Card}>
      <${Empty} title="No predictions yet">They appear when every row has been answered.<//>
    <//>
  `;
}

function Finished({ job }) {
  const load = (signal) => get(`jobs/${job.id}/predictions/summary`, { signal });
  const parts = (summary) => html`
    <div class="stack">
      <${Totals} job=${job} summary=${summary} />
      <${Confusions} confusions=${summary.confusions} />
      <${Rows} job=${job} summary=${summary} />
    </div>
  `;
  return html`
    <${Loaded} resource=${useResource(load, [job.id])}>${parts}<//>
  `;
}

function Totals({ job, summary }) {
  const { rows, unanswered, compared, wrong, graded, scores, cut_off: cutOff } = summary;
  const save = (kind) => () => downloadArtifact(job, `predictions/predictions.${kind}`);
  const actions = html`
    <${Action} icon="download" run=${save("csv")}>CSV<//>
    <${Action} icon="download" run=${save("jsonl")}>JSONL<//>
    <${LinkButton} href=${href("new", { predictions: job.id })} icon="play">Train on these<//>
  `;
  const items = [
    ["Answered", `${count(rows - unanswered)} of ${count(rows)}`],
    compared > 0 && ["Right", percent(1 - wrong / compared), `by ${summary.decided_by}`],
    compared > 0 && ["Wrong", `${count(wrong)} of ${count(compared)}`],
    "similarity" in summary.measures && ["Similarity", figure(summary.measures.similarity)],
    cutOff > 0 && ["Cut off", count(cutOff), "at the length limit"],
    ...Object.entries(scores).map(([name, mean]) => [
      `Mean of ${name}`,
      figure(mean),
      `on ${plural(graded, "row")}`,
    ]),
  ];
  return html`
    <${Card} title="Predictions" actions=${actions}><${Facts} items=${items} /><//>
  `;
}

const verbatim = (text) => html`
  <span class="verbatim">${text}</span>
`;
const written = (answer) =>
  answer
    ? verbatim(answer)
    : html`
        <small>Nothing</small>
      `;

function Confusions({ confusions }) {
  if (!confusions.length) return null;
  const columns = [
    { title: "Reference", cell: ({ reference }) => verbatim(reference) },
    { title: "Answer", cell: ({ answer }) => written(answer) },
    { title: "Rows", kind: "number", cell: ({ rows }) => count(rows) },
  ];
  return html`
    <${Card} title="Commonest confusions">
      <${Table}
        label="Confusions"
        columns=${columns}
        rows=${confusions}
        keyOf=${({ reference, answer }) => JSON.stringify([reference, answer])}
      />
    <//>
  `;
}

function Rows({ job, summary }) {
  const faults = summary.wrong + summary.unanswered;
  const [shown, setShown] = useState(faults ? "wrong" : "all");
  const wrong = shown === "wrong";
  const pages = usePages(`jobs/${job.id}/predictions`, { wrong, limit: ROWS_PER_PAGE });
  const options = {
    wrong: `${summary.unanswered ? "Wrong or unanswered" : "Wrong"} (${count(faults)})`,
    all: `All (${count(summary.rows)})`,
  };
  const choice = html`
    <${Segments} label="Which rows" options=${options} value=${shown} onChange=${setShown} />
  `;
  const columns = [
    { title: "Row", kind: "number", cell: ({ number }) => count(number) },
    { title: wrong ? "Prompt" : "Columns", cell: promptOf },
    wrong && { title: "Reference", cell: ({ reference }) => verbatim(reference) },
    { title: "Answer", cell: (row) => answerOf(row, !wrong) },
    summary.graded > 0 && {
      title: "Scores",
      cell: ({ scores }) => html`
        <${Scores} scores=${scores} />
      `,
    },
  ];
  const table = ({ data }) =>
    data.length
      ? html`
          <${Table} label="Rows" columns=${columns} rows=${data} />
        `
      : html`
          <${Empty} title=${summary.compared ? "No row is wrong" : "No row has a reference"} />
        `;
  return html`
    <${Card} title="Rows" actions=${choice}>
      <${Loaded} resource=${pages}>${table}<//>
      <${Pager} pages=${pages} />
    <//>
  `;
}

function promptOf({ prompt, columns, thumbnails = [] }) {
  const lines = Object.entries(columns).map(([name, value]) => `${name}: ${value}`);
  const images = thumbnails.map((url, index) => ({ url, label: `Image ${index + 1}` }));
  return html`
    <${Attachments} images=${images} />
    ${verbatim(prompt ?? lines.join("\n"))}
  `;
}

function answerOf({ answer, error, correct, finish_reason: ending }, showsVerdict) {
  const badge = (tone, text) => html`
    <span class="badge ${tone}">${text}</span>
  `;
  return html`
    <span class="row tight">
      ${error ? verbatim(error) : written(answer)} ${error && badge("warn", "Not answered")}
      ${ending === "length" && badge("warn", "Cut off")}
      ${showsVerdict && correct === false && badge("bad", "Wrong")}
    </span>
  `;
}
