import { Action, Copy } from "../components/buttons.js";
import { confirmDanger, openDialog } from "../components/dialog.js";
import { Loaded } from "../components/feedback.js";
import { HubTokenCard } from "../components/hub-token.js";
import { Ago, Card, Code, Facts, PageHeader } from "../components/layout.js";
import { Pager, Table, usePages } from "../components/table.js";
import { post, remove } from "../lib/api.js";
import { bytes, count, decimal, NONE } from "../lib/format.js";
import { session, useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";

export const LIMITS = [
  { limit: "max_queued_jobs", usage: "queued_jobs", title: "Queued jobs", format: count },
  {
    limit: "max_running_devices",
    usage: "running_devices",
    title: "Devices in use",
    format: count,
  },
  { limit: "max_stored_bytes", usage: "stored_bytes", title: "Stored", format: bytes },
];

export function usageOf(user, { limit, usage, format }) {
  const most = user.limits[limit];
  return format(user.usage[usage]) + (most == null ? "" : ` of ${format(most)}`);
}

export async function makeKey(user, name) {
  const { secret } = await post("keys", { user, name });
  openDialog({
    title: `A new key for ${user}`,
    body: html`
      <p>Copy it now. It is never shown again.</p>
      <${Code} label="The key">${secret}<//>
      <div><${Copy} text=${secret}>Copy the key<//></div>
    `,
  });
}

export function askForKey(user, done) {
  openDialog({
    title: `Make a key for ${user}`,
    body: html`
      <label class="field">
        <span>What is it for?</span>
        <input name="name" required maxlength="100" placeholder="laptop" />
      </label>
    `,
    action: "Make the key",
    submit: ({ name }) => makeKey(user, name).then(done),
  });
}

export function KeysPage() {
  const me = useMe();
  const pages = usePages("keys", { limit: 50 }, { every: 30 });
  const isInUse = (key) => key.user === me.name && session.get().key?.endsWith(key.ending);
  const revoke = (key) => {
    const effect = isInUse(key)
      ? "You are signed in with it, and will be signed out."
      : "Whatever uses it stops working at once.";
    const owner = key.user === me.name ? "your" : `${key.user}'s`;
    confirmDanger(
      `Revoke ${owner} key “${key.name}”?`,
      `${effect} This cannot be undone.`,
      "Revoke",
      () => remove(`keys/${key.id}`).then(pages.reload),
    );
  };
  const name = (key) => html`
    <span class="row tight">
      <span class="name">${key.name}</span>
      ${
        isInUse(key) &&
        html`
          <span class="badge live">This browser</span>
        `
      }
    </span>
  `;
  const actions = (key) =>
    key.revoked_at
      ? html`
          <span class="badge">Revoked</span>
        `
      : html`
          <${Action} aria-label="Revoke ${key.name}" run=${() => revoke(key)}>Revoke<//>
        `;
  const columns = [
    { title: "Name", kind: "main", cell: name },
    me.is_admin && { title: "User", cell: (key) => key.user },
    {
      title: "Key",
      cell: (key) =>
        key.ending
          ? html`
              <code>…${key.ending}</code>
            `
          : NONE,
    },
    {
      title: "Made",
      cell: (key) => html`
        <${Ago} time=${key.created_at} />
      `,
    },
    { title: "Actions", kind: "actions", cell: actions },
  ];
  const usage = LIMITS.map((each) => [each.title, usageOf(me, each)]);

  return html`
    <${PageHeader} title="Keys" subtitle="A key signs in here, on the command line and in the API.">
      <${Action} class="primary" icon="plus" run=${() => askForKey(me.name, pages.reload)}>
        New key
      <//>
    <//>
    <div class="stack">
      <${Card}>
        <${Loaded} resource=${pages}>
          ${({ data }) => html`
            <${Table} label="Keys" columns=${columns} rows=${data} />
          `}
        <//>
        <${Pager} pages=${pages} />
      <//>
      <${HubTokenCard} />
      <${Card} title="Your usage">
        <${Facts} items=${[["Device hours", decimal(me.usage.device_hours)], ...usage]} />
      <//>
    </div>
  `;
}
