import { isReachable } from "../lib/api.js";
import { signOut, useMe } from "../lib/session.js";
import { useStore } from "../lib/store.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { IconAction, LinkButton } from "./buttons.js";
import { LeftUploads } from "./drop-zone.js";
import { Icon } from "./icon.js";

const SECTIONS = [
  { section: "", label: "Queue", icon: "queue" },
  { section: "jobs", label: "Jobs", icon: "jobs" },
  { section: "compare", label: "Compare", icon: "compare" },
  { section: "chat", label: "Chat", icon: "chat" },
  { section: "aliases", label: "Aliases", icon: "alias" },
  { section: "files", label: "Files", icon: "files" },
  { section: "disk", label: "Disk", icon: "disk" },
  { section: "keys", label: "Keys", icon: "keys" },
  { section: "users", label: "Users", icon: "users", isForAdmins: true },
];

/** Switches the theme. Choosing the system's own theme goes back to following the system. */
function switchTheme() {
  const toDark = document.documentElement.dataset.theme !== "dark";
  if (toDark === matchMedia("(prefers-color-scheme: dark)").matches) {
    localStorage.removeItem("tunery.theme");
  } else {
    localStorage.setItem("tunery.theme", toDark ? "dark" : "light");
  }
  dispatchEvent(new Event("themechosen"));
}

export function Brand() {
  return html`
    <span class="brand">
      <img src="dashboard/icon.svg" alt="" />
      Tunery
    </span>
  `;
}

export function Shell({ route, children }) {
  const me = useMe();
  const isUp = useStore(isReachable);
  const main = useRef(null);
  const shownPath = useRef(route.path);
  const focusMain = () => main.current.focus({ preventScroll: true });
  useLayoutEffect(() => {
    if (shownPath.current === route.path) return;
    shownPath.current = route.path;
    focusMain();
    scrollTo(0, 0);
  }, [route.path]);

  const sections = SECTIONS.filter(({ isForAdmins }) => !isForAdmins || me?.is_admin);
  return html`
    <div class="shell">
      <button type="button" class="skip" onClick=${focusMain}>Skip to the content</button>
      <header class="sidebar">
        <${Brand} />
        <${LinkButton} href="#/new" icon="plus" isPrimary>New job<//>
        <nav aria-label="Main">
          ${sections.map(
            ({ section, label, icon }) => html`
              <a href="#/${section}" aria-current=${section === route.section ? "page" : undefined}>
                <${Icon} name=${icon} />
                ${label}
              </a>
            `,
          )}
          <a href="docs" class="docs">
            <${Icon} name="code" />
            API docs
          </a>
        </nav>
        <div class="account">
          <span>${me?.name}</span>
          <${IconAction} icon="theme" label="Switch between light and dark" run=${switchTheme} />
          <${IconAction} icon="leave" label="Sign out" run=${signOut} />
        </div>
      </header>
      <main ref=${main} tabindex="-1">
        <${LeftUploads} />
        ${children}
      </main>
      <div class="outage" role="status">
        ${!isUp && "The service does not answer. What you see may be old. Trying again…"}
      </div>
    </div>
  `;
}
