// The figures of each source of a data mix, for the plan and the report.
import { compact, count, figure, NONE, percent, words } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Table } from "./table.js";

const number = (title, cell) => ({ title, kind: "number", cell });

export function PlannedSources({ plan: { sources = [], tokens } }) {
  if (!sources.length) return null;
  const columns = [
    { title: "Source", kind: "main", cell: ({ name }) => name },
    { title: "Shape", cell: ({ shapes }) => shapes.map(words).join(", ") },
    number("Rows", ({ read, rejected }) => `${count(read - rejected)} of ${count(read)}`),
    number("Weight", ({ source, weight }) => (source === "train" ? figure(weight) : NONE)),
    number("In an epoch", ({ train }) => count(train)),
    number("Held out", (each) => count(each.eval)),
    number("Trained tokens", ({ tokens: { trained } }) =>
      trained ? `${compact(trained)} (${percent(trained / tokens.trained)})` : NONE,
    ),
  ];
  const keyOf = ({ source, name }) => `${source} ${name}`;
  return html`
    <${Table} label="Sources" columns=${columns} rows=${sources} keyOf=${keyOf} />
  `;
}

/** Returns the report's figures of each source, as pairs of a title and a change. */
export const changesBySource = ({ sources = [] }, titleOf) =>
  sources.flatMap(({ name, held_out: loss, measures }) => [
    [`${name}: held-out loss`, loss],
    ...Object.entries(measures).map(([measure, change]) => [`${name}: ${titleOf(measure)}`, change]),
  ]);
