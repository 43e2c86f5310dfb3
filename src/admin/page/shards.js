// Each keyspace's shards: along the key range, coloured by their load, and as cards with their tablets.

import { element, lag, number, percent, row, size, span } from "./parts.js";

/** Of a keyspace with more shards, only the troubled and the busiest get a card. */
const SHOWN_CARDS = 24;

function mood(shard) {
  if (shard.buffer.state === "failing" || !shard.primary) return "bad";
  if (shard.buffer.cause || shard.tablets.some((tablet) => !tablet.healthy)) return "warn";
  return shard.serving.length ? "good" : "dim";
}

/** The shards along the key range, in as many rows as it takes for none to overlap. */
function ranges(shards) {
  const rows = [];
  const busiest = Math.max(...shards.map((shard) => shard.load.share));
  for (const shard of shards) {
    const share = (hex, otherwise) => (hex ? parseInt(hex.padEnd(8, "0").slice(0, 8), 16) / 2 ** 32 : otherwise);
    const [first, last] = shard.shard === "0" ? [] : shard.shard.split("-");
    const [start, end, writes] = [share(first, 0), share(last, 1), shard.serving.includes("primary")];
    let line = rows.find((other) => other.writes === writes && other.end <= start);
    if (!line) {
      line = { writes, node: element("div", shards.length > SHOWN_CARDS ? "range dense" : "range") };
      rows.push(line);
    }
    const label = busiest ? `${shard.shard} · ${percent(shard.load.share)}` : shard.shard;
    const bar = element("div", mood(shard), span("", label));
    bar.title = label;
    Object.assign(bar.style, { left: `${start * 100}%`, width: `${(end - start) * 100}%` });
    bar.style.setProperty("--heat", percent((0.6 * shard.load.share) / (busiest || 1)));
    line.node.append(bar);
    line.end = end;
  }
  return rows.sort((a, b) => b.writes - a.writes).map((line) => line.node);
}

function card(shard) {
  const { state, cause, waiting } = shard.buffer;
  const tablets = shard.tablets.map((tablet) => [
    row(
      span("", span(tablet.healthy ? "good" : "bad", tablet.healthy ? "● " : "✕ "), tablet.alias, " ", span("dim address", tablet.address)),
      span("dim role", tablet.type === "primary" ? element("b", "", "primary") : `${tablet.type}, ${lag(tablet.lag_seconds)}`),
    ),
    tablet.reason && element("div", tablet.healthy ? "warn" : "bad", tablet.reason),
  ]);
  const title = row(element("b", "", shard.shard), span("dim", `serves ${shard.serving.join(", ") || "nothing"}; epoch ${shard.epoch}`));
  const { per_second: rate = 0, mean_millis: mean = 0, errors_per_second: errors = 0, bytes } = shard.load;
  const figures = element("div", "figures", `${number(rate)} statements/s · ${number(mean)} ms · `, span(errors ? "bad" : "", `${number(errors)} errors/s`), bytes == null ? null : ` · ${size(bytes)}`);
  const buffer = cause && element("b", mood(shard), `Buffer ${state} for ${cause}: ${waiting} waiting`);
  return element("div", "card", title, figures, buffer, tablets.flat());
}

export function keyspaces(status, load) {
  const name = (own) => `${own.keyspace}/${own.shard}`;
  const [tablets, loads] = [status.tablets, load.shards].map((all) => Map.groupBy(all, name));
  const shards = status.shards.map((shard) => ({ ...shard, tablets: tablets.get(name(shard)) ?? [], load: loads.get(name(shard))?.[0] ?? { share: 0 } }));
  return [...Map.groupBy(shards, (shard) => shard.keyspace)].flatMap(([keyspace, own]) => {
    const urgency = (shard) => ({ bad: 4, warn: 2 })[mood(shard)] ?? shard.load.share;
    const shown = new Set(own.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, SHOWN_CARDS));
    const cut = shown.size < own.length ? `; cards for ${shown.size} of ${number(own.length)} shards` : "";
    const title = element("h2", "", keyspace, span("dim", `durability ${own[0].durability}; busier shards are darker${cut}`));
    return [title, ...ranges(own), element("div", "shards", own.filter((shard) => shown.has(shard)).map(card))];
  });
}
