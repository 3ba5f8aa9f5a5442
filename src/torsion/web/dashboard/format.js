// Formatting numbers, times and job ids for display. Times are seconds since the epoch.

const TIME_UNITS = [
  { seconds: 86400, symbol: "d" },
  { seconds: 3600, symbol: "h" },
  { seconds: 60, symbol: "min" },
  { seconds: 1, symbol: "s" },
];
const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export const now = () => Date.now() / 1000;
export const formatCount = (number) => Math.round(number).toLocaleString();
export const formatPercent = (share) => `${Math.round(100 * share)}%`;
export const shortJobId = (id) => id.split(".")[0];
export const jobUrl = (id) => `#/jobs/${encodeURIComponent(id)}`;

// Formats a duration in its largest unit and the next smaller one, such as "2 h 5 min".
export function formatDuration(seconds) {
  const wholeSeconds = Math.max(0, Math.round(seconds));
  const index = TIME_UNITS.findIndex((unit) => wholeSeconds >= unit.seconds);
  if (index < 0) return "0 s";
  const [unit, smallerUnit] = TIME_UNITS.slice(index);
  const text = `${Math.floor(wholeSeconds / unit.seconds)} ${unit.symbol}`;
  if (!smallerUnit) return text;
  const remainder = Math.floor((wholeSeconds % unit.seconds) / smallerUnit.seconds);
  return remainder ? `${text} ${remainder} ${smallerUnit.symbol}` : text;
}

export function formatBytes(size) {
  const exactPower = Math.floor(Math.log2(size) / 10);
  const power = Math.max(0, Math.min(SIZE_UNITS.length - 1, exactPower));
  const amount = Number((size / 1024 ** power).toFixed(1));
  return `${amount} ${SIZE_UNITS[power]}`;
}

// Formats a time of day, with the date unless it is today. The style "short" omits the seconds.
export function formatTime(at, timeStyle = "medium") {
  const date = new Date(at * 1000);
  const time = date.toLocaleTimeString([], { timeStyle, hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${time}`;
}
