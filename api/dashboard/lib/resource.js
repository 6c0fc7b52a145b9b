import { useEffect, useMemo, useRef, useState } from "./ui.js";

const RETRY_SECONDS = 3;

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export function useIsVisible() {
  const [isVisible, setVisible] = useState(!document.hidden);
  useEffect(() => {
    const update = () => setVisible(!document.hidden);
    document.addEventListener("visibilitychange", update);
    return () => document.removeEventListener("visibilitychange", update);
  }, []);
  return isVisible;
}

/**
 * Loads something, and keeps it fresh while the tab is visible. What was loaded stays through a
 * refresh and through an error, and is dropped only when `identity` changes.
 *
 * @template T
 * @param {(signal: AbortSignal, previous?: T) => Promise<T>} load
 * @param {unknown[]} identity What is being loaded.
 * @param {object} [options]
 * @param {number | ((data: T) => number)} [options.every] Seconds between refreshes; 0 for none.
 * @param {unknown} [options.version] A change of this refreshes at once.
 * @returns {{data?: T, error?: Error, reload: () => void}}
 */
export function useResource(load, identity, { every = 0, version } = {}) {
  const held = useMemo(() => ({}), identity);
  const [, redraw] = useState();
  const [reloads, setReloads] = useState(0);
  const isVisible = useIsVisible();
  const latest = useRef(null);
  latest.current = { load, every };

  useEffect(() => {
    if (!isVisible) return;
    const stop = new AbortController();
    let timer;
    async function refresh() {
      const { load, every } = latest.current;
      const outcome = await load(stop.signal, held.data).then(
        (data) => ({ data, error: undefined }),
        (error) => ({ error }),
      );
      if (stop.signal.aborted) return;
      Object.assign(held, outcome);
      redraw(outcome);
      const seconds = secondsUntilNext(outcome, every);
      if (seconds) timer = setTimeout(refresh, seconds * 1000);
    }
    refresh();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [held, isVisible, reloads, version]);

  return { ...held, reload: () => setReloads((count) => count + 1) };
}

function secondsUntilNext({ data, error }, every) {
  if (error) return error.status >= 400 && error.status < 500 ? 0 : RETRY_SECONDS;
  return typeof every === "function" ? every(data) : every;
}

/** Returns a function that aborts the previous request and gives the signal for the next. */
export function useFreshSignal() {
  const current = useRef(null);
  useEffect(() => () => current.current?.abort(), []);
  return () => {
    current.current?.abort();
    current.current = new AbortController();
    return current.current.signal;
  };
}
