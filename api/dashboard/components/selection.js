// Ticking rows of a list, and deleting those that are ticked.
import { remove } from "../lib/api.js";
import { html, useState } from "../lib/ui.js";
import { openDialog } from "./dialog.js";
import { Message, Notice, Problem } from "./feedback.js";

/** Tracks the ticked rows, across pages and filters. `listed` are the rows in view. */
export function useSelection(listed = []) {
  const [ticked, setTicked] = useState([]);
  const has = ({ id }) => ticked.some((row) => row.id === id);
  const set = (rows, isOn) =>
    setTicked((ticked) => [
      ...ticked.filter(({ id }) => !rows.some((row) => row.id === id)),
      ...(isOn ? rows : []),
    ]);
  const rows = ticked.map((row) => listed.find(({ id }) => id === row.id) ?? row);
  return { rows, listed, has, set };
}

export function Tick({ selection, row, name }) {
  return html`
    <input
      type="checkbox"
      aria-label="Select ${name}"
      checked=${selection.has(row)}
      onChange=${({ target }) => selection.set([row], target.checked)}
    />
  `;
}

/** Its children are the actions on the ticked rows. */
export function SelectionBar({ selection: { rows, listed, has, set }, children }) {
  if (!listed.length) return null;
  return html`
    <div class="row selection-bar">
      <label class="toggle">
        <input
          type="checkbox"
          checked=${listed.every(has)}
          onChange=${({ target }) => set(listed, target.checked)}
        />
        All on this page
      </label>
      ${
        rows.length > 0 &&
        html`
          <button type="button" class="link" onClick=${() => set(rows, false)}>
            Untick ${rows.length}
          </button>
          <div class="row push">${children}</div>
        `
      }
    </div>
  `;
}

/**
 * Asks for confirmation, deletes each of `rows` under `path`, and reports any refusals. `warnings`
 * go with `rows`. Refused rows are tried again, because a job cannot be deleted until the jobs that
 * start from it have been.
 */
export function confirmDeleting({ title, text, warnings = [], path, rows, nameOf, onDeleted }) {
  async function submit() {
    const [deleted, refusals] = [[], new Map()];
    for (let before = -1; before < deleted.length;) {
      before = deleted.length;
      for (const row of rows.filter((row) => !deleted.includes(row))) {
        try {
          await remove(`${path}/${row.id}`);
          deleted.push(row);
          refusals.delete(row);
        } catch (error) {
          refusals.set(row, { message: `${nameOf(row)}: ${error.message}` });
        }
      }
    }
    onDeleted(deleted);
    if (!refusals.size) return;
    openDialog({
      title: `Deleted ${deleted.length} of ${rows.length}`,
      body: [...refusals.values()].map(
        (error) => html`
          <${Problem} error=${error} />
        `,
      ),
    });
  }
  const names =
    rows.length > 1 &&
    html`
      <ul class="code">
        ${rows.map(
          (row) => html`
            <li>${nameOf(row)}</li>
          `,
        )}
      </ul>
    `;
  openDialog({
    title,
    body: html`
      <p>${text}</p>
      ${names}
      ${warnings.map(
        (text, index) =>
          text &&
          html`
            <${Notice} tone="warn"><${Message} text=${`${nameOf(rows[index])}: ${text}`} /><//>
          `,
      )}
    `,
    action: "Delete",
    isDanger: true,
    submit,
  });
}
