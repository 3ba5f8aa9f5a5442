// Formatting numbers, times and job ids for display. Times are seconds since the epoch.

const TIME_UNITS = [
  { seconds: 86400, symbol: "d" },
  { seconds: 3600, symbol: "h" },
  { seconds: 60, symbol: "min" },
  { seconds: 1, symbol: "s" },
];
// The durations, in seconds, at which an axis may end. Longer axes end at a whole number of days.
const ROUND_DURATIONS = [
  10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 43200, 86400,
];
const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];
// A smaller difference between the two clocks may be only the delay of a response.
const MIN_CLOCK_ERROR_S = 10;

// A browser that cannot tell its zone calls it "Etc/Unknown", and uses UTC.
export const TIME_ZONE = Intl.DateTimeFormat()
  .resolvedOptions()
  .timeZone.replace("Etc/Unknown", "UTC");
let clockErrorSeconds = 0;

// Takes a response's Date header, so that `now` is right even if this computer's clock is not.
export function noteServerDate(text) {
  const seconds = (Date.now() - Date.parse(text)) / 1000;
  clockErrorSeconds = Math.abs(seconds) > MIN_CLOCK_ERROR_S ? seconds : 0;
}

// Returns the start of the last 24 hours. The server's totals are by quarters of an hour.
export function dayAgo() {
  return Math.floor((now() - 86400) / 900) * 900;
}

export const now = () => Date.now() / 1000 - clockErrorSeconds;
export const formatCount = (number) => Math.round(number).toLocaleString();
export const formatPercent = (share) => `${Math.round(100 * share)}%`;
export const shortJobId = (id) => id.split(".")[0];
export const formatDecimal = (number) =>
  number.toLocaleString([], { minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const formatHours = (hours) => (hours < 1000 ? formatDecimal(hours) : formatCount(hours));
export const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

// Formats the values of a sweep's element. A plain line has the column "".
export function formatRow(row) {
  const values = Object.entries(row ?? {});
  return values.map(([column, value]) => (column ? `${column}=${value}` : value)).join(" ");
}

// Formats a duration in its largest unit and the next smaller one, such as "2 h 5 min".
export function formatDuration(seconds) {
  const wholeSeconds = Math.max(0, Math.floor(seconds));
  const index = TIME_UNITS.findIndex((unit) => wholeSeconds >= unit.seconds);
  if (index < 0) return "0 s";
  const [unit, smallerUnit] = TIME_UNITS.slice(index);
  const text = `${Math.floor(wholeSeconds / unit.seconds)} ${unit.symbol}`;
  if (!smallerUnit) return text;
  const remainder = Math.floor((wholeSeconds % unit.seconds) / smallerUnit.seconds);
  return remainder ? `${text} ${remainder} ${smallerUnit.symbol}` : text;
}

export function roundUpDuration(seconds) {
  return ROUND_DURATIONS.find((round) => round >= seconds) ?? Math.ceil(seconds / 86400) * 86400;
}

export function formatBytes(size) {
  const exactPower = Math.floor(Math.log2(size) / 10);
  const power = Math.max(0, Math.min(SIZE_UNITS.length - 1, exactPower));
  const amount = Number((size / 1024 ** power).toFixed(1));
  return `${amount.toLocaleString()} ${SIZE_UNITS[power]}`;
}

export function formatDateAndTime(at) {
  const options = { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" };
  return new Date(at * 1000).toLocaleString([], options);
}

// Formats a time of day, with the date unless it is today. The style "short" omits the seconds.
export function formatTime(at, timeStyle = "medium") {
  const date = new Date(at * 1000);
  const time = date.toLocaleTimeString([], { timeStyle, hourCycle: "h23" });
  const today = new Date(now() * 1000);
  if (date.toDateString() === today.toDateString()) return time;
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  return `${date.toLocaleDateString([], { year, month: "short", day: "numeric" })} ${time}`;
}
