// A classifier's labels: their rows in a plan, and their figures in a report.
import { count, figure, NONE, plural } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Table } from "./table.js";

const FIRST_SHOWN = 10;
const number = (title, cell) => ({ title, kind: "number", cell });
const NAME = {
  title: "Label",
  kind: "main",
  cell: ({ name }) => html`
    <span class="name">${name}</span>
  `,
};

function Labels({ label, columns, labels }) {
  const [showsAll, setShowsAll] = useState(false);
  const rows = showsAll ? labels : labels.slice(0, FIRST_SHOWN);
  return html`
    <${Table} label=${label} columns=${[NAME, ...columns]} rows=${rows} keyOf=${(r) => r.name} />
    ${
      rows.length < labels.length &&
      html`
        <button type="button" class="link" onClick=${() => setShowsAll(true)}>
          Show all ${count(labels.length)}
        </button>
      `
    }
  `;
}

export function LabelCounts({ labels }) {
  const columns = [
    number("Output", ({ id }) => id ?? NONE),
    number("Training rows", ({ train }) => count(train)),
    number("Held-out rows", (label) => count(label.eval)),
  ];
  return html`
    <div class="stack tight">
      <h3>${plural(labels.length, "label")}</h3>
      <${Labels} label="Labels" columns=${columns} labels=${labels} />
    </div>
  `;
}

export function LabelResults({ labels }) {
  const columns = [
    number("Rows", ({ rows }) => count(rows)),
    number("Precision", ({ precision }) => figure(precision)),
    number("Recall", ({ recall }) => figure(recall)),
    number("F1", ({ f1 }) => figure(f1)),
    { title: "Mistaken for", cell: (label) => label.mistaken_for ?? NONE },
  ];
  return html`
    <${Labels} label="Figures of each label" columns=${columns} labels=${labels} />
  `;
}
