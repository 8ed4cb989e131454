// One function for each part of the page, from `/status` to elements.

const FIRST_ROWS = 12;
const MANY_ROWS = 500;
const LONG_PERIOD = 3600;
const NEARLY_SPENT = 0.1;
const TONES = { ready: "good", queueing: "info", "trial due": "warn", paused: "warn", evicted: "bad", down: "bad" };
const URGENCY = ["down", "evicted", "paused", "trial due", "queueing", "ready"];
const HEALTH_TONES = { good: "good", bad: "bad", neutral: "quiet" };
const NOTICE_TONES = { recovered: "good", fallback: "detour", quota_forecast: "warn", held: "warn" };

const view = { filter: "", expanded: new Set() };

const stateOf = (item) => (item.queueing ? "queueing" : item.trial_due ? "trial due" : item.state);
const isShut = (item) => item.state !== "ready" && !item.queueing;
const isDiverted = (route) => !isShut(route) && route.target && route.target !== route.targets[0];
const isTroubled = (job) => job.recent[0]?.health === "bad";
const pill = (state, tone = TONES[state]) => h(`span.pill.${tone}`, state);
const byUrgency = (items) => items.toSorted((a, b) => URGENCY.indexOf(stateOf(a)) - URGENCY.indexOf(stateOf(b)));
const figure = (number, format = count, tone = "plain") => (number ? h(`span.${tone}`, format(number)) : "");
const isCrowded = ({ routes, targets, jobs }) => [routes, targets, jobs].some((all) => all.length > FIRST_ROWS);

// What passes the filter, drawn by `draw`: the first few, and a button for the rest.
function listing(id, items, nameOf, draw, nothing, few = FIRST_ROWS) {
  const found = items.filter((item) => nameOf(item).toLowerCase().includes(view.filter));
  if (!found.length) return nothing && empty(items.length ? "Nothing matches the filter." : nothing);
  const shown = found.slice(0, view.expanded.has(id) ? MANY_ROWS : few);
  const more = count(found.length - shown.length);
  const rest = view.expanded.has(id)
    ? empty(`${more} more: use the filter.`)
    : h("button.more", { type: "button", "data-expand": id }, `Show ${more} more`);
  return [draw(shown), shown.length < found.length && rest];
}

function about({ version, started, now, store, worker }) {
  const replicas = store.replicas > 1 ? `, ${plural(store.replicas, "replica")}` : "";
  const up = `up ${span(seconds(now) - seconds(started))}`;
  const parts = [version, up, store.kind + replicas, worker && `counts are worker ${worker}'s`];
  return h("span", present(parts).join(" · "));
}

function warnings({ reload_error, store, unsent_notices }) {
  const warning = (title, text) => h("p.warning", h("b", title), " ", text);
  return [
    reload_error && warning("The changed configuration was refused, and the old one still runs.", reload_error),
    store.degraded && warning("The store is failing, so state is kept in memory.", store.reason),
    unsent_notices && warning(`${plural(unsent_notices, "notice")} could not be sent yet.`, "The log says why."),
  ];
}

function verdict({ routes, targets, holds, waiting_calls, jobs, limits, now }) {
  const missed = jobs.filter(isTroubled).length;
  const low = limits.filter((gauge) => gauge.period_s >= LONG_PERIOD && gauge.left < NEARLY_SPENT).length;
  const [stopped, diverted] = [routes.filter(isShut), routes.filter(isDiverted)];
  const [shut, untried] = [targets.filter(isShut), targets.filter((target) => target.trial_due)];
  const named = (all, noun) =>
    all.length > 1 ? `${plural(all.length, noun.toLowerCase())} are` : `${noun} ${all[0].name} is`;
  const worst = (all) => byUrgency(all)[0].state;
  const summary = (all, noun) => [
    `${named(all, noun)} ${new Set(all.map(stateOf)).size > 1 ? "held up" : worst(all)}`,
    TONES[worst(all)],
  ];
  let [text, tone] = ["Every target is ready", "good"];
  if (stopped.length) [text, tone] = summary(stopped, "Route");
  else if (diverted.length) [text, tone] = [`${named(diverted, "Route")} running on a fallback`, "detour"];
  else if (shut.length) [text, tone] = summary(shut, "Target");
  else if (untried.length) [text, tone] = [`${named(untried, "Target")} waiting for a trial call`, "warn"];
  else if (holds.length) [text, tone] = [`Calls can go, with ${plural(holds.length, "hold")} standing`, "warn"];
  else if (waiting_calls) [text, tone] = ["Calls are taking turns", "info"];
  // A short pause has no hold's card to say when it ends.
  const back = shut.map(({ resets_at }) => resets_at).filter((at) => at > now).sort()[0];
  const details = [
    holds.length ? plural(holds.length, "hold") : back ? `Back ${coming(back, now)}` : "No holds",
    waiting_calls ? `${plural(waiting_calls, "call")} waiting` : "nobody is waiting",
    targets.length && `${count(targets.length - shut.length)} of ${plural(targets.length, "target")} taking calls`,
    low && `${plural(low, "quota")} nearly spent`,
    missed && `${plural(missed, "job")} did not deliver`,
  ];
  const unbroken = present(details).map((detail) => detail.replaceAll(" ", "\u00a0"));
  return [h(`p.headline.key.${tone}`, text), h("p.quiet", unbroken.join(" · "))];
}

function holdCard(hold, now) {
  const detour = ({ route, target }) =>
    h("span", `${route} → `, target ? h("b", target) : h("span.bad", "nowhere to go"));
  const trialDue = hold.next_trial_at && hold.next_trial_at <= now;
  const trial = trialDue ? "the next call is a trial" : hold.next_trial_at && `rechecked ${coming(hold.next_trial_at, now)}`;
  const ends = hold.resets_at > now;
  const facts = [hold.jobs.length && `affects ${hold.jobs.join(", ")}`, `began ${relative(hold.since, now)}`, ends && trial];
  return h(
    `article.card.hold.${TONES[hold.state]}`,
    h(
      "div",
      h("h3", placeName(hold), pill(hold.state)),
      h("p", hold.reason),
      h("p.detours", hold.routes.map(detour)),
      h("small", present(facts).join(" · ")),
    ),
    h(
      "div.until",
      h("strong", ends ? `back ${coming(hold.resets_at, now)}` : hold.resets_at ? "reset has passed" : "no known end"),
      h("small", ends ? clock(hold.resets_at, now) : trial),
    ),
    h("button", { type: "button", "data-release": hold.owner, "aria-label": `Release ${hold.owner}` }, "Release"),
  );
}

function holds({ holds, now }) {
  return listing("holds", byUrgency(holds), placeName, (all) => all.map((hold) => holdCard(hold, now)), "", 4);
}

function routes(status) {
  const shut = new Set(status.targets.filter(isShut).map(({ name }) => name));
  const row = (route) => {
    const link = (name, index) => {
      const taken = name === route.target && !isShut(route) && `.taken.${index ? "detour" : "good"}`;
      return h("span", index > 0 && "›\u00a0", h(`span.link${taken || (shut.has(name) ? ".shut" : "")}`, name));
    };
    return [
      h("b", route.name),
      isDiverted(route) ? pill("fallback", "detour") : pill(stateOf(route)),
      h("div.chain", route.targets.map(link)),
      figure(route.totals?.calls.delivered),
      figure(route.totals?.calls.refused, count, "bad"),
    ];
  };
  const headings = ["Route", "State", "Calls go to", ">Delivered", ">Refused"];
  const nameOf = ({ name, targets }) => `${name} ${targets.join(" ")}`;
  const nothing = "No routes are configured: callers name provider/model.";
  return listing("routes", byUrgency(status.routes), nameOf, (all) => table(headings, all.map(row)), nothing);
}

function targets({ targets, now }) {
  const row = (target) => {
    const open = target.keys.filter((key) => !isShut(key)).length;
    const back = isShut(target) && target.resets_at && `back ${coming(target.resets_at, now)}`;
    const notes = [
      back,
      target.cause !== "block" && target.reason?.replace(`${target.name} is `, ""),
      target.keys.length > 1 && `${open} of ${target.keys.length} keys open`,
    ];
    const { throttled = 0, exhausted = 0, overloaded = 0 } = target.verdicts;
    return [
      [h("b", target.name), h("small", present(notes).join(" · "))],
      pill(stateOf(target)),
      figure(target.queued, count, "info"),
      figure(target.in_flight),
      figure(target.totals?.calls.delivered),
      figure(throttled + exhausted, count, "warn"),
      figure(overloaded, count, "bad"),
      figure(target.totals?.usd, money),
    ];
  };
  const headings = ["Target", "State", ">Queued", ">Running", ">Delivered", ">Limited", ">Faults", ">Spend"];
  const draw = (all) => table(headings, all.map(row));
  return listing("targets", byUrgency(targets), ({ name }) => name, draw, "No target has been called yet.");
}

function jobs({ jobs, usage, now }) {
  const listed = new Set(jobs.map(({ name }) => name));
  const strangers = usage.filter(({ name }) => !listed.has(name));
  const mark = (entry) => {
    const title = present([`${clock(entry.slot ?? entry.began, now)}: ${entry.outcome}`, entry.reason]).join(". ");
    return h(`i.${HEALTH_TONES[entry.health]}`, { title });
  };
  const row = (job) => {
    if (!job.recent) {
      const { calls, input_tokens, output_tokens, usd } = job;
      const name = [h("b", job.name), h("small", "since the proxy started")];
      return [name, "", "", ...spending(calls.delivered, calls.refused, input_tokens + output_tokens, usd)];
    }
    const [last, { calls, refused, tokens, usd }] = [job.recent[0], job.spend.today];
    const rank = job.priority !== "normal" && `${job.priority} priority`;
    const plan = [job.route, rank, job.next_slot && `next ${coming(job.next_slot, now)}`];
    const why = isTroubled(job) && (last.reason ?? (last.exit_status && `exit status ${last.exit_status}`));
    return [
      [
        h("b", job.name),
        h("small", { title: job.schedule }, present(plan).join(" · ")),
        why && h("small.bad.why", { title: why }, withLocalTimes(why, now)),
      ],
      last && pill(last.outcome, HEALTH_TONES[last.health]),
      last && h("span.slots", job.recent.slice(0, FIRST_ROWS).reverse().map(mark)),
      ...spending(calls, refused, tokens, usd),
    ];
  };
  const spending = (calls, refused, tokens, usd) =>
    [figure(calls), figure(refused, count, "bad"), figure(tokens), figure(usd, money)];
  const all = [...jobs.toSorted((a, b) => isTroubled(b) - isTroubled(a)), ...strangers];
  const headings = ["Job", "Latest", "Recent", ">Delivered", ">Refused", ">Tokens", ">Spend"];
  return listing("jobs", all, ({ name }) => name, (some) => table(headings, some.map(row)), "No job has called yet.");
}

function waiting({ waiting }) {
  const item = (crowd) =>
    h(
      "div.item",
      h("div.pair", h("b", crowd.job ?? crowd.client ?? "No job"), h("span.info", h("b", plural(crowd.calls, "call")))),
      h("small.pair", h("span", `for ${crowd.targets.join(" or ")}`), h("span", `longest ${span(crowd.longest_s)}`)),
      crowd.priority !== "normal" && h("small", `${crowd.priority} priority`),
    );
  const nameOf = ({ job, client, route, targets }) => present([job, client, route, targets]).join(" ");
  return listing("waiting", waiting, nameOf, (all) => all.map(item), "Nobody is waiting.", 6);
}

function gaugeItem(gauge, now) {
  const long = gauge.period_s >= LONG_PERIOD;
  // A short limit that is spent is only being used in full.
  const tone = gauge.left < NEARLY_SPENT ? (long ? "bad" : "info") : gauge.runs_out_at ? "warn" : "good";
  const [meter, period] = gauge.name.split("/");
  const format = meter === "usd" ? money : count;
  const unit = { usd: "", concurrency: " slots", input: " input tokens", output: " output tokens" }[meter] ?? ` ${meter}`;
  const amounts = `${format(Math.max(0, gauge.amount - gauge.used))} of ${format(gauge.amount)}${unit}`;
  const what = meter === "plan" ? `the plan's ${period} window` : amounts + (period ? ` / ${period}` : "");
  const outlook = gauge.runs_out_at
    ? h("span.warn", `runs out ${coming(gauge.runs_out_at, now)}`)
    : long && gauge.resets_at && h("span", `full ${coming(gauge.resets_at, now)}`);
  return h(
    "div.item",
    h("div.pair", h("span", placeName(gauge)), h("b", `${Math.floor(gauge.left * 100)}%`)),
    h(`svg.meter.${tone}`, { "aria-hidden": true }, h("rect", { width: `${gauge.left * 100}%`, height: 6, rx: 3 })),
    h("small.pair", h("span", what, gauge.source === "learned" && " · learned"), outlook),
  );
}

function limits({ limits, now }) {
  // Long limits come first. Short ones refill by the second, and would never keep still if sorted by what is left.
  const rank = (gauge) => (gauge.period_s >= LONG_PERIOD ? gauge.left - Boolean(gauge.runs_out_at) : 2);
  const draw = (all) => all.map((gauge) => gaugeItem(gauge, now));
  const nothing = "No limit is declared, and none has been learned yet.";
  return listing("limits", limits.toSorted((a, b) => rank(a) - rank(b)), placeName, draw, nothing, 8);
}

function fallbacks({ fallbacks, now }) {
  const item = ({ route, target, calls, usd, last_call_at }) =>
    h(
      "div.item",
      h("div.pair", h("span", `${route} → `, h("b", target)), h("b", usd ? money(usd) : "")),
      h("small", `${plural(calls.delivered, "call")} · last used ${relative(last_call_at, now)}`),
    );
  const nameOf = ({ route, target }) => `${route} ${target}`;
  const dearest = fallbacks.toSorted((a, b) => b.usd - a.usd);
  return listing("fallbacks", dearest, nameOf, (all) => all.map(item), "No call has needed a fallback.", 6);
}

function notices({ notices, now }) {
  const item = ({ event, text, at }) =>
    h(
      "div.item",
      h("small.pair", h(`span.key.${NOTICE_TONES[event] ?? "bad"}`, event.replace("_", " ")), h("span", clock(at, now))),
      h("p", text),
    );
  return listing("notices", notices, ({ text }) => text, (all) => all.map(item), "None since the proxy started.", 3);
}

const PANELS = { about, warnings, verdict, holds, charts, routes, targets, jobs, waiting, limits, fallbacks, notices };
