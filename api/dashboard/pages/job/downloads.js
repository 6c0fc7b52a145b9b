// A job's exports.
import { Action, Copy } from "../../components/buttons.js";
import { Empty, Loaded } from "../../components/feedback.js";
import { Card } from "../../components/layout.js";
import { get } from "../../lib/api.js";
import { bytes, plural } from "../../lib/format.js";
import { hasModel, titleOf } from "../../lib/jobs.js";
import { useResource } from "../../lib/resource.js";
import { downloadArtifact } from "../../lib/saving.js";
import { html } from "../../lib/ui.js";
import { askToExport } from "./export-dialog.js";

const ABOUT = {
  adapter: "The LoRA weights alone, to load on the base model.",
  merged: "The whole model, ready to serve.",
  gguf: "One file for llama.cpp, with a Modelfile. In its folder, run: ollama create NAME",
  base: "The merge that this job started from, which its adapter needs.",
};

export function Downloads({ job }) {
  const load = async (signal) => {
    const { data } = await get(`jobs/${job.id}/artifacts`, { signal, query: { limit: 10 } });
    return data.filter(({ name }) => !name.startsWith("checkpoint-")); // exports come first
  };
  const exports = useResource(load, [job.id], { version: job.status });
  const list = (artifacts) =>
    artifacts.length
      ? html`
          <div class="pair top">
            ${artifacts.map(
              (each) => html`
                <${Export} key=${each.name} job=${job} artifact=${each} />
              `,
            )}
          </div>
        `
      : html`
          <${Card}><${Empty} title="No exports">They appear when training has succeeded.<//><//>
        `;
  const exportAsGguf = () =>
    askToExport({
      model: job.id,
      title: "Export as GGUF",
      name: `${titleOf(job)}, GGUF`,
      formats: ["gguf"],
    });
  return html`
    <${Loaded} resource=${exports}>${list}<//>
    ${
      hasModel(job) &&
      job.plan.start.head === "tokens" &&
      html`
        <div class="row"><${Action} run=${exportAsGguf}>Export as GGUF<//></div>
      `
    }
  `;
}

function Export({ job, artifact: { name, path, files, bytes: size } }) {
  const button = html`
    <${Action}
      class="primary"
      icon="download"
      aria-label="Download ${name}, ${bytes(size)} tar"
      run=${() => downloadArtifact(job, name)}
    >
      ${bytes(size)} tar
    <//>
  `;
  return html`
    <${Card} title=${name} actions=${button}>
      <div class="stack tight">
        <p>${ABOUT[name]}</p>
        <div class="lead">
          <code>${path}</code>
          <${Copy} text=${path} label="Copy the path of ${name}" />
        </div>
        <details>
          <summary>${plural(files.length, "file")}</summary>
          ${files.map(
            (file) => html`
              <div class="lead">
                <${Action} class="link" run=${() => downloadArtifact(job, `${name}/${file.name}`)}>
                  ${file.name}
                <//>
                <small class="push">${bytes(file.bytes)}</small>
                <${Copy} text=${file.sha256} label="Copy the SHA-256 of ${file.name}" />
              </div>
            `,
          )}
        </details>
      </div>
    <//>
  `;
}
