// Shows the end of a job's log, and fetches new bytes with Range requests.
import { Action } from "../../components/buttons.js";
import { Empty, Loaded } from "../../components/feedback.js";
import { Card } from "../../components/layout.js";
import { request } from "../../lib/api.js";
import { bytes } from "../../lib/format.js";
import { hasEnded } from "../../lib/jobs.js";
import { useResource } from "../../lib/resource.js";
import { download } from "../../lib/saving.js";
import { html, useLayoutEffect, useRef } from "../../lib/ui.js";

const TAIL_BYTES = 2 ** 17;
const MOST_BYTES = 8 * TAIL_BYTES;
const COLOUR_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** @returns {Promise<{start: number, end: number, pieces: string[], decoder: TextDecoder}>} */
async function readOn(path, signal, known) {
  const goesOn = known?.end > 0 && known.end - known.start < MOST_BYTES;
  // Start at the last known byte, because an empty range would be refused.
  const range = goesOn ? `${known.end - 1}-${known.end + MOST_BYTES}` : `-${TAIL_BYTES}`;
  const response = await request(path, { signal, headers: { Range: `bytes=${range}` } });
  const content = new Uint8Array(await response.arrayBuffer());
  const first = Number(response.headers.get("Content-Range")?.match(/\d+/) ?? 0);
  const log = goesOn ? known : { start: first, end: first, pieces: [], decoder: new TextDecoder() };
  const added = log.decoder.decode(content.subarray(log.end - first), { stream: true });
  const pieces = added ? [...log.pieces, added.replace(COLOUR_CODES, "")] : log.pieces;
  return { ...log, end: first + content.length, pieces };
}

export function Log({ job }) {
  const path = `jobs/${job.id}/logs`;
  const load = (signal, known) => readOn(path, signal, known);
  const log = useResource(load, [job.id], { every: hasEnded(job) ? 0 : 2, version: job.status });
  const { start, end } = log.data ?? {};
  const save = html`
    <${Action} icon="download" run=${() => download(path, `${job.id}.log`)}>Download<//>
  `;
  return html`
    <${Card}
      title=${start ? `The last ${bytes(end - start)}` : "All output"}
      actions=${end > 0 && save}
    >
      <${Loaded} resource=${log}>
        ${({ pieces }) =>
          end
            ? html`
                <${Tail} pieces=${pieces} />
              `
            : html`
                <${Empty} title="Nothing has been printed" />
              `}
      <//>
    <//>
  `;
}

/**
 * Follows the log's end until the reader scrolls up. Each piece has its own node, so that selected
 * text stays selected.
 */
function Tail({ pieces }) {
  const element = useRef(null);
  const isAtEnd = useRef(true);
  useLayoutEffect(() => {
    if (isAtEnd.current) element.current.scrollTop = element.current.scrollHeight;
  }, [pieces]);
  const note = ({ target }) => {
    isAtEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 8;
  };
  return html`
    <pre
      class="code log"
      ref=${element}
      tabindex="0"
      role="group"
      aria-label="Log"
      onScroll=${note}
    >
${pieces}</pre>
  `;
}
