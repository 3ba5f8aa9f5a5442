// Numbers and times, for people.

const TIME_UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export const now = () => Date.now() / 1000;
export const count = (number) => Math.round(number).toLocaleString();
export const percent = (share) => `${Math.round(100 * share)}%`;
export const shortId = (id) => id.split(".")[0];
export const jobLink = (id) => `#/jobs/${encodeURIComponent(id)}`;

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const first = TIME_UNITS.findIndex(([size]) => whole >= size);
  if (first < 0) return "0 s";
  const [size, unit] = TIME_UNITS[first];
  const [smaller, next] = TIME_UNITS[first + 1] ?? [Infinity];
  const rest = Math.floor((whole % size) / smaller);
  return `${Math.floor(whole / size)} ${unit}${rest ? ` ${rest} ${next}` : ""}`;
}

export function bytes(size) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(size) / 10)));
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function moment(at, timeStyle = "medium") {
  const date = new Date(at * 1000);
  const time = date.toLocaleTimeString([], { timeStyle, hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${time}`;
}
