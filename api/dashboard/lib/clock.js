// The service's time. A browser's own clock may be wrong by minutes or hours.
const PRECISION_SECONDS = 3;
let offset = 0;

/** Sets the clock from a response's Date header, which is exact to a second or two. */
export function noteServiceTime(header) {
  const seen = (Date.parse(header) - Date.now()) / 1000;
  if (Math.abs(seen - offset) > PRECISION_SECONDS) offset = seen;
}

export const now = () => Date.now() / 1000 + offset;
