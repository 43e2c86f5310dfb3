// What clients ask of this gate: charts, statements, keys and tables.

import { element, number, percent, row, size, span, table } from "./parts.js";

const CHART_SECONDS = 120;
const SHOWN_ROWS = 10;

const code = (text) => element("code", "", text);
const unbroken = (...texts) => texts.map((text) => span("", text));

function chart(title, unit, values) {
  const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, area] = [svgElement("svg"), svgElement("polygon")];
  const [peak, start] = [Math.max(0, ...values), CHART_SECONDS - values.length + 1];
  const points = values.map((value, index) => `${start + index},${100 - (98 * value) / (peak || 1)}`);
  area.setAttribute("points", [`${start},100`, ...points, `${CHART_SECONDS},100`].join(" "));
  svg.setAttribute("viewBox", `1 0 ${CHART_SECONDS - 1} 101`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(area);
  const now = element("b", "", `${number(values.at(-1) ?? 0)}${unit}`);
  const time = (share) => span("", new Date(Date.now() - share * CHART_SECONDS * 1000).toLocaleTimeString("en-GB"));
  const axis = element("div", "row axis dim", [1, 0.5, 0].map(time));
  return element("div", "card", row(span("", title, " ", now), span("dim", `peak ${number(peak)}`)), svg, axis);
}

export function charts(seconds) {
  const series = (value) => seconds.slice(-CHART_SECONDS).map(value);
  return [
    chart("Requests", "/s", series((second) => second.requests)),
    chart("Mean latency", " ms", series((second) => second.total_micros / 1000 / (second.requests || 1))),
    chart("Slowest", " ms", series((second) => second.longest_micros / 1000)),
    chart("Errors", "/s", series((second) => second.errors)),
  ];
}

export function processes(all) {
  const state = (own) => {
    if (own.waits_for) return element("div", "warn", `waiting for ${own.waits_for}`);
    return own.is_running ? `running ${own.shards.length ? `on ${own.shards.join(", ")}` : "in the gate"}` : "idle in a transaction";
  };
  // Quicker ones would only make the page jump.
  const oldest = all.filter((own) => own.seconds >= 0.5).sort((a, b) => b.seconds - a.seconds);
  const cells = (own) => [code(own.sql ?? ""), ...unbroken(`${number(own.seconds)} s`), state(own), ...unbroken(own.user, own.id)];
  return table("Running statements", ["Statement", "For", "State", "Account", "Id"], oldest.slice(0, SHOWN_ROWS).map(cells));
}

export function rules(all) {
  const cells = (rule) => [code(rule.shape), ...unbroken(`${rule.keyspace}/${rule.name}`, rule.account ?? "all")];
  return table("Query rules", ["Shape", "Rule", "Account"], all.map(cells));
}

export function shapes(all) {
  const cells = ({ sql, tier, count, total_seconds: total }) => [code(sql), ...unbroken(tier, number(count), `${number((total * 1000) / (count || 1))} ms`, `${number(total)} s`)];
  return table("Costliest statements", ["Shape", "Tier", "Count", "Mean", "Total"], all.map(cells));
}

export function hotKeys(all) {
  const cells = (key) => [code(`${key.column} = ${key.value}`), ...unbroken(`${key.keyspace}.${key.table}`, key.shards.join(", "), percent(key.share), `${number(key.statements_per_second)}/s`)];
  return table("Hot keys", ["Key", "Table", "Shard", "Share of the table's", "Statements"], all.slice(0, SHOWN_ROWS).map(cells));
}

export function tables(all) {
  const cells = (own) => unbroken(`${own.keyspace}.${own.table}`, own.key.join(", ") || span("dim", own.layout), number(own.rows), size(own.bytes));
  return table("Largest tables", ["Table", "Shard key", "Rows, about", "Size"], all.slice(0, 2 * SHOWN_ROWS).map(cells));
}
