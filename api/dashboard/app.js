import { Dialogs } from "./components/dialog.js";
import { Empty, Loaded, Problem } from "./components/feedback.js";
import { Shell } from "./components/shell.js";
import { get } from "./lib/api.js";
import { useResource } from "./lib/resource.js";
import { useRoute } from "./lib/router.js";
import { Me, session } from "./lib/session.js";
import { useStore } from "./lib/store.js";
import { html, render, useErrorBoundary } from "./lib/ui.js";
import { AliasesPage } from "./pages/aliases.js";
import { ChatPage } from "./pages/chat.js";
import { ComparePage } from "./pages/compare/page.js";
import { DiskPage } from "./pages/disk.js";
import { FilesPage } from "./pages/files.js";
import { JobPage } from "./pages/job/page.js";
import { JobsPage } from "./pages/jobs.js";
import { KeysPage } from "./pages/keys.js";
import { NewJobPage } from "./pages/new-job/page.js";
import { QueuePage } from "./pages/queue.js";
import { SignInPage } from "./pages/sign-in.js";
import { UsersPage } from "./pages/users.js";

const PAGES = new Map([
  ["", QueuePage],
  ["jobs", JobsPage],
  ["new", NewJobPage],
  ["compare", ComparePage],
  ["chat", ChatPage],
  ["aliases", AliasesPage],
  ["files", FilesPage],
  ["disk", DiskPage],
  ["keys", KeysPage],
  ["users", UsersPage],
]);

function NotFound() {
  return html`
    <${Empty} title="There is no such page"><a href="#/">Go to the queue</a><//>
  `;
}

function Page({ route: { section, id, query } }) {
  const [error] = useErrorBoundary(reportError);
  if (error)
    return html`
      <${Problem} error=${error} retry=${() => location.reload()} />
    `;
  const Shown = section === "jobs" && id ? JobPage : (PAGES.get(section) ?? NotFound);
  return html`
    <${Shown} id=${id} query=${query} />
  `;
}

function SignedIn() {
  const route = useRoute();
  const me = useResource((signal) => get("users/me", { signal }), [], { every: 30 });
  return html`
    <${Me.Provider} value=${me.data}>
      <${Shell} route=${route}>
        <${Loaded} resource=${me}>
          ${() => html`
            <${Page} key=${route.path} route=${route} />
          `}
        <//>
      <//>
      <${Dialogs} />
    <//>
  `;
}

function App() {
  const { key, reason } = useStore(session);
  return key
    ? html`
        <${SignedIn} key=${key} />
      `
    : html`
        <${SignInPage} reason=${reason} />
      `;
}

render(
  html`
    <${App} />
  `,
  document.getElementById("app"),
);
