// Where data comes from: an upload, any of the schema's other kinds of source, or a list of them.
import { IconAction, Segments } from "../../components/buttons.js";
import { DropZone } from "../../components/drop-zone.js";
import { Problem } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import { get } from "../../lib/api.js";
import { bytes, dateTime } from "../../lib/format.js";
import { isObject } from "../../lib/json.js";
import { useResource } from "../../lib/resource.js";
import { html, useState } from "../../lib/ui.js";
import { Fields, Fold, Frame } from "./fields.js";
import { child, children, forgetSetAside, set, switchKind } from "./nodes.js";

const KINDS = {
  file: "File",
  hub: "Hub",
  path: "On the box",
  sample: "Sample",
  predictions: "Predictions",
  several: "Several",
};
const variantsOf = (shape) => new Map(shape.variants.map((each) => [each.required[0], each]));
const named = (kinds) => Object.fromEntries(kinds.map((key) => [key, KINDS[key] ?? key]));
const asListed = (source) => (isObject(source) ? source : { file: source ?? "" });

export function Source({ node, label }) {
  const variants = variantsOf(node.shape);
  const [chosen, setChosen] = useState("file");
  const given = isObject(node.value)
    ? [...variants.keys()].find((key) => key in node.value)
    : node.value && "file";
  const isList = Array.isArray(node.value) || (isObject(node.value) && "file" in node.value);
  const kind = isList ? "several" : given || chosen;

  function choose(next) {
    if (next === kind) return;
    const [only] = variants.get(next)?.fields[next].options ?? [];
    const fresh = next === "several" ? [asListed(node.value)] : only && { [next]: only };
    setChosen(next);
    switchKind(node, kind, next, fresh);
  }

  const options = named(["file", ...variants.keys(), "several"]);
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
          : kind === "several"
            ? html`
                <${SourceList} node=${node} />
              `
            : html`
                <${Described} nodes=${children({ ...node, shape: variants.get(kind) })} />
              `
      }
    <//>
  `;
}

function SourceList({ node }) {
  const listOf = (value) => [value ?? []].flat().map(asListed);
  const sources = listOf(node.value);
  const nodeOf = (value, index) => ({
    path: [...node.path, index],
    shape: node.shape.item,
    value,
    update: (change) =>
      node.update((list) => listOf(list).with(index, change(listOf(list)[index]) ?? {})),
  });
  function drop(index) {
    forgetSetAside(); // the sources after it get other paths
    set(node, sources.length > 1 ? sources.toSpliced(index, 1) : undefined);
  }
  return html`
    ${sources.map(
      (source, index) => html`
        <div class="nested item">
          <${ListedSource} node=${nodeOf(source, index)} label="Source ${index + 1}" />
          <${IconAction} icon="close" label="Remove source ${index + 1}" run=${() => drop(index)} />
        </div>
      `,
    )}
    <div>
      <button type="button" onClick=${() => set(node, [...sources, asListed()])}>
        <${Icon} name="plus" />
        Add a source
      </button>
    </div>
  `;
}

function ListedSource({ node, label }) {
  const variants = variantsOf(node.shape);
  const [chosen, setChosen] = useState("file");
  const kind = [...variants.keys()].find((key) => key in node.value) ?? chosen;
  const own = { ...node, shape: variants.get(kind) };
  function choose(next) {
    const [only = ""] = variants.get(next).fields[next].options ?? [];
    setChosen(next);
    if (next !== kind) switchKind(node, kind, next, { [next]: only });
  }
  const shown = [...(kind === "file" ? [] : [kind]), "weight", "name"];
  return html`
    <${Frame} node=${node} label=${label} help="" isGroup>
      <${Segments}
        label="Kind of ${label.toLowerCase()}"
        options=${named([...variants.keys()])}
        value=${kind}
        onChange=${choose}
      />
      ${
        kind === "file" &&
        html`
          <${Upload} node=${child(own, "file")} label=${label} />
        `
      }
      <${Fields} nodes=${shown.map((name) => child(own, name))} />
      <${Fold} title="How to read it" nodes=${children(own, [kind, ...shown])} />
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
