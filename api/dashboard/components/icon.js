import { html } from "../lib/ui.js";

const PATHS = {
  queue: "M4 4h7v7H4zM15 5h5M15 10h5M4 15h16M4 20h16",
  jobs: "M9 6h11M9 12h11M9 18h11M4.5 6h.01M4.5 12h.01M4.5 18h.01",
  compare: "M4 4v16h16M8 7c2 6 5 8 12 9M11 5c2 4 4 5 9 6",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  alias: "M4 4h8l8 8-8 8-8-8zM8.5 8.5h.01",
  files: "M6 3h8l5 5v13H6zM14 3v5h5",
  disk: "M4 13l3-8h10l3 8v6H4zM4 13h16M16 16h.01",
  keys: "M11 13l9-9M17 7l3 3M12 16a4 4 0 1 1-8 0 4 4 0 0 1 8 0",
  users: "M16 8a4 4 0 1 1-8 0 4 4 0 0 1 8 0M4 21c1-8 15-8 16 0",
  code: "M9 7l-5 5 5 5M15 7l5 5-5 5",
  plus: "M12 5v14M5 12h14",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  check: "M5 13l4 4L19 7",
  close: "M6 6l12 12M18 6L6 18",
  pause: "M9 5v14M15 5v14",
  play: "M7 5l12 7-12 7z",
  retry: "M19 13a7 7 0 1 1-2-6l3 2M20 4v5h-5",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  warning: "M12 4l9 16H3zM12 10v4M12 17h.01",
  theme: "M20 14A8 8 0 1 1 10 4a7 7 0 0 0 10 10",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
};

export function Icon({ name }) {
  return html`
    <svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>
  `;
}
