// Draws the status page. Every text goes in as a text node, never as markup.

const CHART_SECONDS = 120;
const SHOWN_EVENTS = 12;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const span = (className, ...text) => element("span", className, ...text);
const row = (...children) => element("div", "row", ...children);
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const lag = (seconds) => (seconds == null ? "lag ?" : `lag ${number(seconds)} s`);

function table(title, header, rows) {
  const line = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  const body = element("table", "", line("th", header), rows.map((cells) => line("td", cells)));
  return rows.length ? [element("h2", "", title), body] : [];
}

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
  return element("div", "card", row(span("", title, " ", now), span("dim", `peak ${number(peak)}`)), svg);
}

function charts(seconds) {
  const series = (value) => seconds.slice(-CHART_SECONDS).map(value);
  return [
    chart("Requests", "/s", series((second) => second.requests)),
    chart("Mean latency", " ms", series((second) => second.total_micros / 1000 / (second.requests || 1))),
    chart("Slowest", " ms", series((second) => second.longest_micros / 1000)),
    chart("Errors", "/s", series((second) => second.errors)),
  ];
}

function mood(shard) {
  if (shard.buffer.state === "failing" || !shard.primary) return "bad";
  if (shard.buffer.cause || shard.tablets.some((tablet) => !tablet.healthy)) return "warn";
  return shard.serving.length ? "good" : "dim";
}

/** The shards along the key range, in as many rows as it takes for none to overlap. */
function ranges(shards) {
  const rows = [];
  for (const shard of shards) {
    const share = (hex, otherwise) => (hex ? parseInt(hex.padEnd(8, "0").slice(0, 8), 16) / 2 ** 32 : otherwise);
    const [first, last] = shard.shard === "0" ? [] : shard.shard.split("-");
    const [start, end, writes] = [share(first, 0), share(last, 1), shard.serving.includes("primary")];
    let line = rows.find((other) => other.writes === writes && other.end <= start);
    if (!line) {
      line = { writes, node: element("div", "range") };
      rows.push(line);
    }
    const bar = element("div", mood(shard), shard.shard);
    Object.assign(bar.style, { left: `${start * 100}%`, width: `calc(${(end - start) * 100}% - 2px)` });
    line.node.append(bar);
    line.end = end;
  }
  return rows.sort((a, b) => b.writes - a.writes).map((line) => line.node);
}

function shardCard(shard) {
  const { state, cause, waiting } = shard.buffer;
  const tablets = shard.tablets.map((tablet) => [
    row(
      span("", span(tablet.healthy ? "good" : "bad", tablet.healthy ? "● " : "✕ "), tablet.alias),
      span("dim", tablet.type === "primary" ? element("b", "", "primary") : `${tablet.type}, ${lag(tablet.lag_seconds)}`),
    ),
    tablet.reason && element("div", tablet.healthy ? "warn" : "bad", tablet.reason),
  ]);
  const title = row(element("b", "", shard.shard), span("dim", `serves ${shard.serving.join(", ") || "nothing"}; epoch ${shard.epoch}`));
  const buffer = cause && element("b", mood(shard), `Buffer ${state} for ${cause}: ${waiting} waiting`);
  return element("div", "card", title, buffer, tablets.flat());
}

function keyspaces(shards) {
  return [...new Set(shards.map((shard) => shard.keyspace))].flatMap((name) => {
    const own = shards.filter((shard) => shard.keyspace === name);
    const title = element("h2", "", name, span("dim", `durability ${own[0].durability}`));
    return [title, ...ranges(own), element("div", "shards", own.map(shardCard))];
  });
}

function workflows(all) {
  const rows = all.flatMap((workflow) =>
    workflow.shards.map((shard) => {
      const bar = element("progress", "");
      bar.value = shard.state === "following" ? 1 : shard.rows / (shard.estimated_rows || 1);
      const pace = shard.table ? `${number(shard.rows_per_second)}/s, ${shard.seconds_left ?? "?"} s left` : lag(shard.lag_seconds);
      const state = element("div", shard.reason ? "warn" : "", shard.state, shard.reason && `: ${shard.reason}`);
      const what = [workflow.kind.replace("_", "-"), workflow.tables.join(", ")].join(" ");
      return [`${workflow.keyspace}/${workflow.running}`, what, shard.shard, state, span("", bar, ` ${number(shard.rows)} rows, ${pace}`), workflow.traffic.primary];
    }),
  );
  return table("Workflows", ["Workflow", "Does", "Reads", "State", "Progress", "Writes go to"], rows);
}

function migrations(all) {
  const state = (migration) => element("div", migration.state === "failed" ? "warn" : "", migration.state, migration.message && `: ${migration.message}`);
  const cells = (migration) => [element("code", "", migration.uuid), `${migration.keyspace}.${migration.table}`, state(migration)];
  return table("Migrations", ["Migration", "Table", "State"], all.map(cells));
}

function streams(all) {
  const state = (part) => (part.reason ? element("div", "warn", part.reason) : part.copying ? `copying ${part.copying}` : "following");
  const rows = all.flatMap((stream) => Object.entries(stream.shards).map(([shard, part]) => [stream.consumer, shard, part.tablet, state(part)]));
  return table("Streams on this gate", ["Consumer", "Shard", "Tablet", "State"], rows);
}

function transactions(all) {
  const cells = (branch) => [element("code", "", branch.id), branch.shard, branch.waits_for ?? "?", element("div", "warn", branch.reason)];
  return table("Transactions in doubt", ["Transaction", "Prepared on", "Waits for", "Reason"], all.map(cells));
}

function shapes(all) {
  const cells = ({ sql, tier, count, total_seconds: total }) => [
    element("code", "", sql),
    ...[tier, number(count), `${number((total * 1000) / (count || 1))} ms`, `${number(total)} s`].map((text) => span("", text)),
  ];
  return table("Costliest statements", ["Shape", "Tier", "Count", "Mean", "Total"], all.map(cells));
}

function events(all) {
  const cells = ({ time, level, message, details }) => [
    span("dim", new Date(time).toLocaleTimeString("en-GB")),
    span({ WARN: "warn", ERROR: "bad" }[level] ?? "", message),
    element("code", "dim", details),
  ];
  return table("Recent events", ["Time", "Event", "Details"], all.slice(0, SHOWN_EVENTS).map(cells));
}

function problems(status) {
  const rows = status.problems.map(({ kind, message, fix }) => [element("div", kind === "at_risk" ? "warn" : "bad", message), element("div", "", fix)]);
  for (const { alias, keyspace, shard, saved_transactions: saved } of status.tablets) {
    if (saved) {
      const what = `${alias} had transactions that nobody acknowledged (${saved.gtids})`;
      rows.push([element("div", "dim", what), element("div", "", `read ${saved.table} on the servers of ${keyspace}/${shard}`)]);
    }
  }
  return table("Needs attention", ["What", "What to do"], rows);
}

function summary(status, clients) {
  const held = status.shards.filter((shard) => shard.buffer.cause).length;
  const unhealthy = status.tablets.filter((tablet) => !tablet.healthy).length;
  const troubles = [
    held && `Shards that hold requests: ${held}`,
    unhealthy && `Unhealthy tablets: ${unhealthy}`,
    status.problems.length && `Problems: ${status.problems.length}`,
  ].filter(Boolean);
  const gate = status.gates.find((own) => own.answering);
  return [
    element("b", troubles.length ? "bad" : "good", troubles.join(" · ") || "All is well"),
    span("dim", `${clients} clients · gate ${gate?.name ?? ""}${gate?.controller ? ", the controller" : ""} · ${status.gates.length} in all`),
  ];
}

async function refresh() {
  const read = async (path) => (await fetch(path, { signal: AbortSignal.timeout(5000) })).json();
  let parts;
  try {
    const [status, activity] = await Promise.all(["api/status", "api/activity"].map(read));
    for (const shard of status.shards) {
      shard.tablets = status.tablets.filter((tablet) => tablet.keyspace === shard.keyspace && tablet.shard === shard.shard);
    }
    parts = {
      summary: summary(status, activity.clients),
      problems: problems(status),
      transactions: transactions(status.transactions),
      charts: charts(activity.seconds),
      keyspaces: keyspaces(status.shards),
      workflows: [...workflows(status.workflows), ...migrations(status.migrations)],
      streams: streams(status.streams),
      shapes: shapes(activity.shapes),
      events: events(activity.events),
    };
  } catch (error) {
    parts = { summary: [element("b", "bad", `The gate does not answer, so this is out of date (${error.message})`)] };
  }
  parts.summary.unshift(element("h1", "", "shardgate"));
  // Drawing anew would take away text that is being selected.
  if (getSelection().isCollapsed) {
    for (const [id, nodes] of Object.entries(parts)) document.getElementById(id).replaceChildren(...nodes);
  }
  setTimeout(refresh, 1000);
}

refresh();
