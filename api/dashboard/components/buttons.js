import { copyText } from "../lib/saving.js";
import { html, useState } from "../lib/ui.js";
import { showError } from "./dialog.js";
import { Icon } from "./icon.js";

/**
 * Runs `run`, never twice at once, and shows its error. It is not disabled, as that drops focus.
 */
export function Action({ run, icon, children, ...attributes }) {
  const [isBusy, setBusy] = useState(false);
  async function click() {
    if (isBusy) return;
    setBusy(true);
    try {
      await run();
    } catch (error) {
      showError(error);
    }
    setBusy(false);
  }
  return html`
    <button type="button" aria-busy=${isBusy} onClick=${click} ...${attributes}>
      ${
        icon &&
        html`
          <${Icon} name=${icon} />
        `
      }${children}
    </button>
  `;
}

export function IconAction({ label, ...rest }) {
  return html`
    <${Action} class="quiet" aria-label=${label} title=${label} ...${rest} />
  `;
}

export function LinkButton({ icon, children, isPrimary, ...attributes }) {
  return html`
    <a class=${isPrimary ? "button primary" : "button"} ...${attributes}>
      ${
        icon &&
        html`
          <${Icon} name=${icon} />
        `
      }${children}
    </a>
  `;
}

/** With children it is a labelled button; without, an icon. */
export function Copy({ text, label, children }) {
  const [isCopied, setCopied] = useState(false);
  async function run() {
    await copyText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), 2000);
  }
  const icon = isCopied ? "check" : "copy";
  return html`
    ${
      children
        ? html`
            <${Action} icon=${icon} run=${run}>${children}<//>
          `
        : html`
            <${IconAction} icon=${icon} run=${run} label=${label} />
          `
    }
    <span class="unseen" role="status">${isCopied && "Copied"}</span>
  `;
}

/** A row of buttons for choosing one value. `options` maps each value to its label. */
export function Segments({ label, options, value, onChange }) {
  return html`
    <div class="segments" role="group" aria-label=${label}>
      ${Object.entries(options).map(
        ([option, text]) => html`
          <button type="button" aria-pressed=${option === value} onClick=${() => onChange(option)}>
            ${text}
          </button>
        `,
      )}
    </div>
  `;
}

export function Toggle({ checked, onChange, children, ...attributes }) {
  return html`
    <label class="toggle">
      <input
        type="checkbox"
        checked=${checked}
        ...${attributes}
        onChange=${(event) => onChange(event.target.checked)}
      />
      ${children}
    </label>
  `;
}
