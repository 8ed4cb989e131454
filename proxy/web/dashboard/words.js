// Numbers and times as people say them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const count = (number) => (number < 10000 ? Math.round(number).toLocaleString("en") : compact.format(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const seconds = (stamp) => Date.parse(stamp) / 1000;

function money(usd) {
  const digits = usd >= 1000 ? 0 : usd && usd < 0.01 ? 4 : 2;
  return `$${usd.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

function span(length) {
  const whole = Math.max(0, Math.round(length));
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const index = units.findIndex(([size]) => whole >= size);
  if (index < 0 || index === 3) return `${whole} s`;
  const [[size, unit], [smallSize, smallUnit]] = units.slice(index);
  const [large, small] = [Math.floor(whole / size), Math.floor((whole % size) / smallSize)];
  return small && large < 10 ? `${large} ${unit} ${small} ${smallUnit}` : `${large} ${unit}`;
}

// `now` is the proxy's clock, which the browser's need not match.
function relative(stamp, now) {
  const ahead = seconds(stamp) - seconds(now);
  return ahead > 0 ? `in ${span(ahead)}` : ahead < 0 ? `${span(-ahead)} ago` : "just now";
}

const coming = (stamp, now) => `in ${span(Math.max(1, seconds(stamp) - seconds(now)))}`;

function clock(stamp, now) {
  const date = new Date(stamp);
  const today = date.toDateString() === new Date(now).toDateString();
  const day = today ? {} : { weekday: "short", day: "numeric", month: "short" };
  return date.toLocaleString(undefined, { ...day, hour: "2-digit", minute: "2-digit" });
}

const withLocalTimes = (text, now) => text.replace(/\d{4}-\d\d-\d\dT[\d:]{8}Z/g, (stamp) => clock(stamp, now));

function placeName({ owner, scope, key, key_id }) {
  if (scope === "job" || scope === "client") return `${scope} ${owner}`;
  if (key === "caller") return `${owner} · caller ${key_id.slice(0, 6)}`;
  return key ? `${owner} · key ${key}` : owner;
}
