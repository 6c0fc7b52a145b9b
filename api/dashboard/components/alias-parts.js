// Setting an alias, and showing a job's aliases.
import { get, getAll } from "../lib/api.js";
import { count } from "../lib/format.js";
import { shortId } from "../lib/jobs.js";
import { useResource } from "../lib/resource.js";
import { createStore, useStore } from "../lib/store.js";
import { html, useId, useState } from "../lib/ui.js";
import { openDialog } from "./dialog.js";

const changes = createStore(0);

export const aliasPath = (name) => `aliases/${encodeURIComponent(name)}`;

export async function setAlias(name, model) {
  await get(aliasPath(name), { method: "PUT", body: { model } });
  changes.set(changes.get() + 1);
}

function useAliases(query = {}) {
  const load = (signal) => getAll("aliases", { signal, query });
  const options = { every: 30, version: useStore(changes) };
  return useResource(load, [query.job_id], options).data ?? [];
}

/** A link to the job behind an alias or one of its versions. */
export function Target({ job_id, job_name, step }) {
  return html`
    <a href="#/jobs/${job_id}" title=${job_id}>
      ${job_name ?? shortId(job_id)}${step != null && `, step ${count(step)}`}
    </a>
  `;
}

function NameField() {
  const [name, setName] = useState("");
  const [known, list] = [useAliases(), useId()];
  const existing = known.find((each) => each.name === name.trim());
  return html`
    <label class="field">
      <span>Alias</span>
      <input
        name="name"
        required
        maxlength="64"
        placeholder="triage-prod"
        autocomplete="off"
        list=${list}
        onInput=${({ target }) => setName(target.value)}
      />
    </label>
    <datalist id=${list}>
      ${known.map(
        (each) => html`
          <option value=${each.name} />
        `,
      )}
    </datalist>
    <small role="status">
      ${
        existing
          ? html`
              This moves ${existing.name} away from ${" "}
              <${Target} ...${existing} />
            `
          : "An alias works wherever a model is named, and keeps its model from being deleted."
      }
    </small>
  `;
}

/** Asks which alias is to point at a job or a checkpoint. */
export function askForAlias(title, model) {
  const body = html`
    <${NameField} />
  `;
  const submit = ({ name }) => setAlias(name.trim(), model);
  openDialog({ title: `Set an alias for ${title}`, body, action: "Set the alias", submit });
}

/** The aliases that point at a job or its checkpoints, and those that its spec was given. */
export function AliasBadges({ job }) {
  const badge = (name, text) => html`
    <a class="badge live" href="#/aliases/${name}">${text}</a>
  `;
  return html`
    ${useAliases({ job_id: job.id }).map(({ name, step }) =>
      badge(name, step == null ? `alias ${name}` : `alias ${name}: step ${count(step)}`),
    )}
    ${job.resolved_aliases.map(({ param, alias, version }) =>
      badge(alias, `${param}: ${alias}, version ${version}`),
    )}
  `;
}
