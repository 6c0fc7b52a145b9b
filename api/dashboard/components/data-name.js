import { get } from "../lib/api.js";
import { shortId } from "../lib/jobs.js";
import { useResource } from "../lib/resource.js";
import { html } from "../lib/ui.js";

const names = new Map(); // a file keeps its name, so each is asked for once

function nameOfFile(id) {
  const ask = () =>
    get(`files/${encodeURIComponent(id)}`).then(
      ({ filename }) => filename || id,
      (error) => {
        if (error.status === 404) return "a deleted or private file";
        names.delete(id);
        throw error;
      },
    );
  if (!names.has(id)) names.set(id, ask());
  return names.get(id);
}

function nameOf(source) {
  if (typeof source === "string") return nameOfFile(source);
  if (source.name) return source.name;
  if (source.file) return nameOfFile(source.file);
  if (source.predictions) return `the predictions of ${shortId(source.predictions)}`;
  return source.hub ?? source.path ?? source.sample;
}

export const sourceOf = ({ spec }) => spec.data?.train ?? spec.data?.eval;

/** What a source of data is called: its own name, its file's, its data set or its path. */
export function DataName({ source }) {
  const load = async () => {
    const [first, ...others] = [source].flat();
    return (await nameOf(first)) + (others.length ? ` and ${others.length} more` : "");
  };
  return html`
    <span>${useResource(load, [JSON.stringify(source)]).data}</span>
  `;
}
