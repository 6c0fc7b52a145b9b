// Components for the states of a request: loading, empty and failed.
import { createContext, html, useContext } from "../lib/ui.js";
import { fixLabel, inPagesWords } from "../lib/wording.js";
import { Icon } from "./icon.js";

export function Notice({ tone = "info", children }) {
  return html`
    <div class="notice ${tone}" role=${tone === "bad" ? "alert" : undefined}>
      ${
        tone !== "info" &&
        html`
          <${Icon} name=${tone === "good" ? "check" : "warning"} />
        `
      }
      <div>${children}</div>
    </div>
  `;
}

/** Provides the function that applies a fix, on pages that can apply one. */
export const ApplyFix = createContext(undefined);

export function FixButtons({ fixes = [] }) {
  const apply = useContext(ApplyFix);
  if (!apply || !fixes.length) return null;
  return html`
    <div class="row fixes">
      ${fixes.map(
        (fix) => html`
          <button type="button" onClick=${() => apply(fix)}>${fixLabel(fix)}</button>
        `,
      )}
    </div>
  `;
}

/** An error or a warning of the service's, with a button for each of its fixes. */
export function Message({ text, fixes }) {
  return html`
    <p class="verbatim"><${Prose} text=${inPagesWords(text, fixes)} /></p>
    <${FixButtons} fixes=${fixes} />
  `;
}

export function Problem({ error, retry }) {
  return html`
    <${Notice} tone="bad">
      <${Message} text=${error.message} fixes=${error.fixes} />
      ${
        retry &&
        html`
          <button type="button" class="link" onClick=${retry}>Try again</button>
        `
      }
    <//>
  `;
}

export function Loading({ children = "Loading…" }) {
  return html`
    <p class="loading" role="status">${children}</p>
  `;
}

export function Empty({ title, children }) {
  return html`
    <div class="empty">
      <strong>${title}</strong>
      ${
        children &&
        html`
          <p>${children}</p>
        `
      }
    </div>
  `;
}

/** Calls its child with the resource's data. Outages are reported by the shell, not here. */
export function Loaded({ resource: { data, error, reload }, children }) {
  const isShown = error && (data === undefined || error.code !== "unreachable");
  return html`
    ${
      isShown &&
      html`
        <${Problem} error=${error} retry=${reload} />
      `
    }
    ${
      data === undefined
        ? !error &&
          html`
            <${Loading} />
          `
        : children(data)
    }
  `;
}

/** Text in which `backticks` mark code, as in the API's descriptions. */
export function Prose({ text = "" }) {
  return text.split(/`([^`\n]+)`/).map((part, index) =>
    index % 2
      ? html`
          <code>${part}</code>
        `
      : part,
  );
}
