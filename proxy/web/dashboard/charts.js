// Bar charts of the last hour.

const HEIGHT = 100;

// A herd or two would flatten every other bar, so such bars are drawn cut short.
function ceilingOf(totals) {
  const [peak, , usual = 0, ...rest] = totals.filter(Boolean).sort((a, b) => b - a);
  return rest.length >= 5 && peak > 3 * usual ? 1.6 * usual : (peak ?? 0);
}

function chart(history, { title, headline, series, format, least }) {
  const points = history.delivered.map((_, index) => series.map(({ field }) => history[field][index]));
  const ceiling = Math.max(ceilingOf(points.map(sum)), least);
  const bar = (values, index) => {
    const time = new Date((seconds(history.start) + index * history.step_s) * 1000).toLocaleTimeString();
    const words = values.map((value, layer) => `${format(value)} ${series[layer].name}`).join(", ");
    const scale = HEIGHT / Math.max(ceiling, sum(values));
    const cut = sum(values) > ceiling && [10, 20].map((y) => h("rect.cut", { x: index, width: 1, y, height: 4 }));
    let top = HEIGHT;
    const layers = values.map((value, layer) => {
      const height = value * scale;
      top -= height;
      return value > 0 && h(`rect.${series[layer].tone}`, { x: index + 0.12, width: 0.76, y: top, height });
    });
    const slot = h("rect.slot", { x: index, width: 1, height: HEIGHT });
    return h("g", h("title", `${time}: ${words}`), slot, layers, cut);
  };
  const frame = { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  const legend = series.filter(({ field }, index) => !index || sum(history[field])).map(({ field, name, tone }) =>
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
