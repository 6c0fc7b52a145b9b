// Mapping columns, with the file's own columns and first rows in view.
import { Loaded } from "../../components/feedback.js";
import { RowsTable, useRows } from "../../components/rows.js";
import { html, useState } from "../../lib/ui.js";
import { Field, Fields, Fold, Frame, Menu } from "./fields.js";
import { child, children, set } from "./nodes.js";

const USUAL_ROLES = ["prompt", "completion", "messages", "text"];

/** The column mapping. `data` is the spec's `data` node. Rows are shown only for an upload. */
export function Columns({ data }) {
  const own = child(data, "columns");
  const node = { ...own, shape: { ...own.shape, nullable: false } };
  const file = data.value?.train ?? data.value?.eval;
  const [wasOpened, setOpened] = useState(false);
  if (!file && !node.value) return null;
  const roles =
    typeof file === "string" && wasOpened
      ? html`
          <${FromFile} node=${node} file=${file} data=${data.value} />
        `
      : html`
          <${Fields} nodes=${children(node)} />
        `;
  return html`
    <${Fold} title="Columns and first rows" nodes=${children(node)} onOpen=${() => setOpened(true)}>
      <${Frame}
        node=${node}
        label="Which column is what"
        help="Needed only where the plan cannot tell, or guesses wrong."
        isGroup
      >
        ${roles}
      <//>
    <//>
  `;
}

function FromFile({ node, file, data }) {
  const rows = useRows(file, data);
  const columns = rows.data?.columns ?? [];
  const options = [[undefined, "Detect it"], ...columns.map((name) => [name, name]), ["", "None"]];
  const menu = (role) =>
    rows.error
      ? html`
          <${Field} node=${role} />
        `
      : html`
          <${Menu}
            node=${role}
            options=${options}
            value=${role.value ?? undefined}
            onChange=${(value) => set(role, value)}
          />
        `;
  const others = children(node, USUAL_ROLES);
  return html`
    <${Loaded} resource=${rows}>
      ${(found) => html`
        <${RowsTable} label="First rows" ...${found} />
      `}
    <//>
    <div class="fields">${USUAL_ROLES.map((role) => menu(child(node, role)))}</div>
    <${Fold} title="Other roles" nodes=${others}><div class="fields">${others.map(menu)}</div><//>
  `;
}
