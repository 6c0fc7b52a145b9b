import { Action, IconAction } from "../components/buttons.js";
import { confirmDanger, openDialog } from "../components/dialog.js";
import { Empty, Loaded } from "../components/feedback.js";
import { Card, PageHeader } from "../components/layout.js";
import { Pager, Table, usePages } from "../components/table.js";
import { patch, post, remove } from "../lib/api.js";
import { decimal } from "../lib/format.js";
import { useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { askForKey, LIMITS, makeKey, usageOf } from "./keys.js";

const unitOf = (limit) => (limit.endsWith("_bytes") ? 2 ** 30 : 1);
const shownLimit = (user, limit) =>
  `${user?.limits[limit] == null ? "" : user.limits[limit] / unitOf(limit)}`;

/** Returns only the edited limits. The others may be the team's defaults, and must stay so. */
function changedLimits(fields, user) {
  const changed = LIMITS.filter(({ limit }) => fields[limit] !== shownLimit(user, limit));
  const value = (limit) =>
    fields[limit] === "" ? null : Math.round(fields[limit] * unitOf(limit));
  return Object.fromEntries(changed.map(({ limit }) => [limit, value(limit)]));
}

function UserFields({ user }) {
  const flag = (name, label) => html`
    <label class="toggle">
      <input type="checkbox" name=${name} defaultChecked=${user?.[name]} />
      ${label}
    </label>
  `;
  return html`
    ${
      !user &&
      html`
        <label class="field">
          <span>Name</span>
          <input name="name" required maxlength="64" />
        </label>
      `
    }
    ${flag("is_admin", "Admin: sees and changes everything")}
    ${user && flag("is_active", "Active: their keys work")}
    <h3>Limits</h3>
    <div class="fields thirds">
      ${LIMITS.map(
        ({ limit, title }) => html`
          <label class="field">
            <span>${title}${unitOf(limit) > 1 && " (GiB)"}</span>
            <input
              type="number"
              min="0"
              step=${unitOf(limit) > 1 ? "any" : 1}
              name=${limit}
              placeholder="The team's"
              defaultValue=${shownLimit(user, limit)}
            />
          </label>
        `,
      )}
    </div>
  `;
}

function add(done) {
  async function submit(fields) {
    const { name } = fields;
    await post("users", { name, is_admin: "is_admin" in fields, limits: changedLimits(fields) });
    done();
    await makeKey(name, "default");
  }
  openDialog({
    title: "Add a user",
    body: html`
      <${UserFields} />
    `,
    action: "Add, and make a key",
    submit,
  });
}

function edit(user, done) {
  const submit = (fields) =>
    patch(`users/${user.id}`, {
      is_admin: "is_admin" in fields,
      is_active: "is_active" in fields,
      limits: changedLimits(fields, user),
    }).then(done);
  openDialog({
    title: `Change ${user.name}`,
    body: html`
      <${UserFields} user=${user} />
    `,
    action: "Save",
    submit,
  });
}

function discard(user, done) {
  const text = "Their keys go too. A user who owns a job or a file can only be made inactive.";
  confirmDanger(`Remove ${user.name}?`, text, "Remove", () =>
    remove(`users/${user.id}`).then(done),
  );
}

export function UsersPage() {
  const pages = usePages("users", { limit: 50 }, { every: 15 });
  if (!useMe().is_admin)
    return html`
      <${Empty} title="Only admins manage users" />
    `;
  const name = (user) => html`
    <span class="row tight">
      <span class="name">${user.name}</span>
      ${
        user.is_admin &&
        html`
          <span class="badge live">Admin</span>
        `
      }
      ${
        !user.is_active &&
        html`
          <span class="badge warn">Inactive</span>
        `
      }
    </span>
  `;
  const actions = (user) => html`
    <${Action} aria-label="Change ${user.name}" run=${() => edit(user, pages.reload)}>Change<//>
    <${IconAction}
      icon="keys"
      label="Make a key for ${user.name}"
      run=${() => askForKey(user.name)}
    />
    <${IconAction}
      icon="trash"
      label="Remove ${user.name}"
      run=${() => discard(user, pages.reload)}
    />
  `;
  const columns = [
    { title: "User", kind: "main", cell: name },
    { title: "Device hours", kind: "number", cell: (user) => decimal(user.usage.device_hours) },
    ...LIMITS.map((each) => ({
      title: each.title,
      kind: "number",
      cell: (user) => usageOf(user, each),
    })),
    { title: "Actions", kind: "actions", cell: actions },
  ];
  return html`
    <${PageHeader} title="Users" subtitle="The team, and what each uses of their limits.">
      <${Action} class="primary" icon="plus" run=${() => add(pages.reload)}>Add a user<//>
    <//>
    <${Card}>
      <${Loaded} resource=${pages}>
        ${({ data }) => html`
          <${Table} label="Users" columns=${columns} rows=${data} />
        `}
      <//>
      <${Pager} pages=${pages} />
    <//>
  `;
}
