import { aliasPath, setAlias, Target } from "../components/alias-parts.js";
import { Action, Copy, IconAction, LinkButton } from "../components/buttons.js";
import { confirmDanger, openDialog } from "../components/dialog.js";
import { Empty, Loaded } from "../components/feedback.js";
import { Ago, Card, PageHeader } from "../components/layout.js";
import { Pager, Table, usePages } from "../components/table.js";
import { get, post, remove } from "../lib/api.js";
import { shortId } from "../lib/jobs.js";
import { useResource } from "../lib/resource.js";
import { go, href } from "../lib/router.js";
import { mayChange, useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";

const target = (row) => html`
  <${Target} ...${row} />
`;
const ago = (time) => html`
  <${Ago} time=${time} />
`;

export function AliasesPage({ id }) {
  return html`
    <${id ? History : List} name=${id} />
  `;
}

function askForTarget(alias, done) {
  const body = html`
    ${
      !alias &&
      html`
        <label class="field">
          <span>Alias</span>
          <input name="name" required maxlength="64" placeholder="triage-prod" />
        </label>
      `
    }
    <label class="field">
      <span>Job or checkpoint</span>
      <input name="model" required placeholder="job-…" />
    </label>
    <small>Give its id, or another alias. A job's page can set an alias too.</small>
  `;
  const submit = ({ name = alias.name, model }) => setAlias(name.trim(), model.trim()).then(done);
  const title = alias ? `Move ${alias.name}` : "Set an alias";
  openDialog({ title, body, action: "Set the alias", submit });
}

function List() {
  const pages = usePages("aliases", { limit: 50 }, { every: 30 });
  const name = (alias) => html`
    <a class="name" href="#/aliases/${alias.name}">${alias.name}</a>
  `;
  const columns = [
    { title: "Alias", kind: "main", cell: name },
    { title: "Points at", cell: target },
    { title: "Version", kind: "number", cell: (alias) => alias.version },
    { title: "Owner", cell: (alias) => alias.owner },
    { title: "Job", cell: (alias) => (alias.shared ? "Shared" : "Private") },
    { title: "Moved", cell: (alias) => ago(alias.updated_at) },
  ];
  const table = ({ data }) =>
    data.length
      ? html`
          <${Table} label="Aliases" columns=${columns} rows=${data} />
        `
      : html`
          <${Empty} title="No aliases yet">Set one on the page of a job that has succeeded.<//>
        `;
  return html`
    <${PageHeader} title="Aliases" subtitle="A stable name for a job or a checkpoint.">
      <${Action} class="primary" icon="plus" run=${() => askForTarget(null, pages.reload)}>
        New alias
      <//>
    <//>
    <${Card}>
      <${Loaded} resource=${pages}>${table}<//>
      <${Pager} pages=${pages} />
    <//>
  `;
}

function History({ name }) {
  const alias = useResource((signal) => get(aliasPath(name), { signal }), [name], { every: 30 });
  if (alias.error?.status === 404) {
    return html`
      <${Empty} title="There is no such alias">It was deleted, or is not shared with you.<//>
    `;
  }
  return html`
    <${Loaded} resource=${alias}>
      ${(data) => html`
        <${Header} alias=${data} reload=${alias.reload} />
        <${Versions} alias=${data} reload=${alias.reload} />
      `}
    <//>
  `;
}

function Header({ alias, reload }) {
  const discard = () =>
    confirmDanger(
      `Delete the alias ${alias.name}?`,
      "Whatever uses the name stops working, and its history goes for good. Its model stays.",
      "Delete",
      () => remove(aliasPath(alias.name)).then(() => go("aliases")),
    );
  const subtitle = html`
    ${target(alias)}
    <span>${alias.owner}</span>
    <${Copy} text=${alias.name} label="Copy the name" />
  `;
  return html`
    <${PageHeader} title=${alias.name} subtitle=${subtitle}>
      <${LinkButton} href=${href("chat", { model: alias.name })} icon="chat" isPrimary>Chat<//>
      <${LinkButton} href=${href("new", { model: alias.name })} icon="play">Train on<//>
      ${
        mayChange(useMe(), alias) &&
        html`
          <${Action} run=${() => askForTarget(alias, reload)}>Move<//>
          <${IconAction} icon="trash" label="Delete the alias" run=${discard} />
        `
      }
    <//>
  `;
}

function Versions({ alias, reload }) {
  const path = aliasPath(alias.name);
  const isOwn = mayChange(useMe(), alias);
  const pages = usePages(`${path}/history`, { limit: 25 }, { version: alias.version });
  const rollBack = ({ version, model }) =>
    openDialog({
      title: `Roll back to version ${version}?`,
      body: html`
        <p>${alias.name} then points at ${shortId(model)}. Submitted jobs keep their model.</p>
      `,
      action: "Roll back",
      submit: () => post(`${path}/rollback`, { version }).then(reload),
    });
  const actions = (each) => {
    if (each.version === alias.version) return "Current";
    if (!each.is_available) return "No longer available";
    return (
      isOwn &&
      each.model !== alias.model &&
      html`
        <${Action} aria-label="Roll back to version ${each.version}" run=${() => rollBack(each)}>
          Roll back
        <//>
      `
    );
  };
  const title = ({ version, restores }) =>
    restores ? `Version ${version}, back to ${restores}` : `Version ${version}`;
  const columns = [
    { title: "Version", kind: "main", cell: title },
    { title: "Points at", cell: target },
    { title: "By", cell: (each) => each.set_by },
    { title: "Set", cell: (each) => ago(each.created_at) },
    { title: "Actions", kind: "actions", cell: actions },
  ];
  return html`
    <${Card} title="History">
      <${Loaded} resource=${pages}>
        ${({ data }) => html`
          <${Table} label="History" columns=${columns} rows=${data} />
        `}
      <//>
      <${Pager} pages=${pages} />
    <//>
  `;
}
