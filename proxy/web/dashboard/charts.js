// Bar charts of the last hour.

const HEIGHT = 100;

function chart(history, { title, headline, series, format, least }) {
  const points = history.delivered.map((_, index) => series.map(({ field }) => history[field][index]));
  const peak = Math.max(...points.map(sum));
  const scale = HEIGHT / Math.max(peak, least);
  const bar = (values, index) => {
    const time = new Date((seconds(history.start) + index * history.step_s) * 1000).toLocaleTimeString();
    const words = values.map((value, layer) => `${format(value)} ${series[layer].name}`).join(", ");
    let top = HEIGHT;
    const layers = values.map((value, layer) => {
      const height = value * scale;
      top -= height;
      return value > 0 && h(`rect.${series[layer].tone}`, { x: index + 0.12, width: 0.76, y: top, height });
    });
    return h("g", h("title", `${time}: ${words}`), h("rect.slot", { x: index, width: 1, height: HEIGHT }), layers);
  };
  const frame = { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  const legend = series.map(({ field, name, tone }) =>
    h(`span.key.${tone}`, series.length > 1 && `${format(sum(history[field]))} `, name),
  );
  return h(
    "figure.card",
    h("figcaption", h("h2", title), h("strong", headline)),
    h("svg.bars", { ...frame, role: "img", "aria-label": `${title}: ${headline}` }, points.map(bar)),
    h("div.axis", h("span", `${span(points.length * history.step_s)} ago`), h("span", "now")),
    h("div.legend", legend),
  );
}

function charts({ history }) {
  const outcomes = [
    { field: "delivered", name: "delivered", tone: "good" },
    { field: "fell_back", name: "by fallback", tone: "detour" },
    { field: "refused", name: "refused", tone: "bad" },
    { field: "failed", name: "failed", tone: "quiet" },
  ];
  const single = (title, field, name, tone, format, least, total = sum) =>
    chart(history, { title, headline: format(total(history[field])), series: [{ field, name, tone }], format, least });
  const calls = count(sum(outcomes.flatMap(({ field }) => history[field])));
  const priced = sum(history.usd) > 0;
  return [
    chart(history, { title: "Calls", headline: calls, series: outcomes, format: count, least: 4 }),
    single("Longest wait", "longest_wait_s", "in queue or backoff", "info", span, 5, (all) => Math.max(...all)),
    single("Limits met", "throttled", "turned away upstream", "warn", count, 4),
    priced
      ? single("Spend", "usd", "on priced models", "good", money, 1e-6)
      : single("Tokens", "tokens", "in and out", "good", count, 100),
  ];
}
