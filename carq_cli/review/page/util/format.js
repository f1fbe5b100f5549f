// Text formatting of numbers and tracks.

const numberFormat = new Intl.NumberFormat("en");

export const formatNumber = (value) => numberFormat.format(value);

export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatFrameRange = (first, last) =>
  first === last
    ? `frame ${formatNumber(first)}`
    : `frames ${formatNumber(first)}–${formatNumber(last)}`;

/** Format a track's `id`. A provisional id, which is negative, is not shown. */
export const formatTrackId = (id) => (id < 0 ? "…" : String(id));

export const formatTrackTitle = ({ name, id }) => `${name} ${formatTrackId(id)}`;
