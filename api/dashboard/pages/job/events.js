import { Toggle } from "../../components/buttons.js";
import { Loading, Message } from "../../components/feedback.js";
import { Card } from "../../components/layout.js";
import { eventBatches, request } from "../../lib/api.js";
import { dateTime } from "../../lib/format.js";
import { hasEnded } from "../../lib/jobs.js";
import { sleep, useIsVisible } from "../../lib/resource.js";
import { html, useEffect, useRef, useState } from "../../lib/ui.js";

const AT_ONCE = 200;

/** Follows the job's stream while the tab is visible, and goes on from where it broke. */
function useEvents(job) {
  const [events, setEvents] = useState([]);
  const lastId = useRef(undefined);
  const isVisible = useIsVisible();
  const isOver = hasEnded(job);

  async function read(signal) {
    const query = { stream: true, after: lastId.current };
    for await (const batch of eventBatches(
      await request(`jobs/${job.id}/events`, { query, signal }),
    )) {
      const added = batch.map((data) => JSON.parse(data));
      lastId.current = added.at(-1)?.id ?? lastId.current;
      setEvents((events) => events.concat(added));
    }
  }

  async function follow(signal) {
    while (!signal.aborted) {
      // The page's own polling reports an outage or a deleted job.
      const isWhole = await read(signal).then(
        () => true,
        () => false,
      );
      if (isWhole && isOver) return;
      await sleep(2);
    }
  }

  useEffect(() => {
    const stop = new AbortController();
    if (isVisible) follow(stop.signal);
    return () => stop.abort();
  }, [isVisible, isOver, job.finished_at]);
  return events;
}

export function Events({ job }) {
  const [showsProgress, setShowsProgress] = useState(false);
  const [most, setMost] = useState(AT_ONCE);
  const all = useEvents(job);
  const events = all.filter(({ type }) => showsProgress || type !== "progress");
  const toggle = html`
    <${Toggle} checked=${showsProgress} onChange=${setShowsProgress}>Show progress<//>
  `;
  return html`
    <${Card} title="Newest first" actions=${toggle}>
      ${
        !all.length &&
        html`
          <${Loading} />
        `
      }
      <ol class="events">
        ${events
          .slice(-most)
          .reverse()
          .map(
            ({ id, created_at, level, type, message }) => html`
              <li key=${id}>
                <small>${dateTime(created_at)}</small>
                <span class="badge ${{ warn: "warn", error: "bad" }[level] ?? ""}">
                  ${type.replaceAll("_", " ")}
                </span>
                <${Message} text=${message} />
              </li>
            `,
          )}
      </ol>
      ${
        events.length > most &&
        html`
          <button type="button" class="link" onClick=${() => setMost(most + AT_ONCE)}>
            Show older events
          </button>
        `
      }
    <//>
  `;
}
