// Where data comes from: an upload, or any of the schema's other kinds of source.
import { Segments } from "../../components/buttons.js";
import { DropZone } from "../../components/drop-zone.js";
import { Problem } from "../../components/feedback.js";
import { get } from "../../lib/api.js";
import { bytes, dateTime } from "../../lib/format.js";
import { isObject } from "../../lib/json.js";
import { useResource } from "../../lib/resource.js";
import { html, useState } from "../../lib/ui.js";
import { Fields, Fold, Frame } from "./fields.js";
import { children, set, switchKind } from "./nodes.js";

const KINDS = {
  file: "File",
  hub: "Hub",
  path: "On the box",
  sample: "Sample",
  predictions: "Predictions",
};

export function Source({ node, label }) {
  const variants = new Map(node.shape.variants.map((shape) => [shape.required[0], shape]));
  const [chosen, setChosen] = useState("file");
  const given = isObject(node.value)
    ? [...variants.keys()].find((key) => key in node.value)
    : node.value && "file";
  const kind = given || chosen;

  function choose(next) {
    if (next === kind) return;
    const [only] = variants.get(next)?.fields[next].options ?? [];
    setChosen(next);
    switchKind(node, kind, next, only && { [next]: only });
  }

  const options = Object.fromEntries(
    ["file", ...variants.keys()].map((key) => [key, KINDS[key] ?? key]),
  );
  return html`
    <${Frame} node=${node} label=${label} help="" isGroup>
      <${Segments}
        label="Source of ${label.toLowerCase()}"
        options=${options}
        value=${kind}
        onChange=${choose}
      />
      ${
        kind === "file"
          ? html`
              <${Upload} node=${node} label=${label} />
            `
          : html`
              <${Described} nodes=${children({ ...node, shape: variants.get(kind) })} />
            `
      }
    <//>
  `;
}

function Described({ nodes: [main, ...rest] }) {
  return html`
    <${Fields} nodes=${rest.length > 1 ? [main] : [main, ...rest]} />
    ${
      rest.length > 1 &&
      html`
        <${Fold} title="Split and revision" nodes=${rest} />
      `
    }
  `;
}

function Upload({ node, label }) {
  const id = typeof node.value === "string" ? node.value : "";
  const files = useResource((signal) => get("files", { signal, query: { limit: 100 } }), [], {
    version: id,
  });
  const listed = files.data?.data ?? [];
  return html`
    <${DropZone} onUploaded=${(file) => set(node, file.id)} />
    ${
      files.error &&
      html`
        <${Problem} error=${files.error} />
      `
    }
    ${
      (id || listed.length > 0) &&
      html`
        <select
          aria-label="Uploaded file for ${label.toLowerCase()}"
          value=${id}
          onChange=${({ target }) => set(node, target.value || undefined)}
        >
          <option value="">${id ? "No file" : "Or pick one that is uploaded…"}</option>
          ${
            id &&
            !listed.some((file) => file.id === id) &&
            html`
              <option value=${id}>${id}</option>
            `
          }
          ${listed.map(
            (file) => html`
              <option key=${file.id} value=${file.id}>
                ${`${file.filename} (${bytes(file.bytes)}, ${dateTime(file.created_at)})`}
              </option>
            `,
          )}
        </select>
      `
    }
  `;
}
