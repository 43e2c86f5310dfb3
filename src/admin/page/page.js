// Draws the status page each second.

import { charts, hotKeys, processes, rules, shapes, tables } from "./load.js";
import { element, lag, number, span, table } from "./parts.js";
import { keyspaces } from "./shards.js";

const SHOWN_EVENTS = 12;

/** The admin token, once it has been typed in, and whether the gate has refused it or its absence. */
const access = { token: null, isRefused: false };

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

function summary(status, load) {
  const held = status.shards.filter((shard) => shard.buffer.cause).length;
  const unhealthy = status.tablets.filter((tablet) => !tablet.healthy).length;
  const troubles = [
    held && `Shards that hold requests: ${held}`,
    unhealthy && `Unhealthy tablets: ${unhealthy}`,
    status.problems.length && `Problems: ${status.problems.length}`,
    ...load.troubles,
  ].filter(Boolean);
  const role = status.gates.some((gate) => gate.answering && gate.controller) ? ", the controller" : "";
  const whose = load.gates > 1 ? `Clients and load are those of gate ${load.gate}${role}, one of ${load.gates}` : `gate ${load.gate}`;
  return [element("b", troubles.length ? "bad" : "good", troubles.join(" · ") || "All is well"), span("dim", `${number(load.clients)} clients · ${whose}`)];
}

const get = (path, headers) => fetch(path, { headers, signal: AbortSignal.timeout(5000) });

async function readHotKeys() {
  if (access.isRefused) return [];
  const response = await get("api/hot-keys", access.token === null ? {} : { Authorization: `Bearer ${access.token}` });
  const answer = await response.json();
  access.isRefused = !response.ok;
  document.getElementById("token").hidden = response.ok;
  document.getElementById("refusal").textContent = response.ok || access.token === null ? "" : answer.error;
  return response.ok ? hotKeys(answer.hot_keys) : [];
}

async function refresh() {
  const read = async (path) => (await get(path)).json();
  let parts;
  try {
    const [status, activity, load, running] = await Promise.all(["api/status", "api/activity", "api/load", "api/processes?running"].map(read));
    parts = {
      summary: summary(status, load),
      problems: problems(status),
      transactions: transactions(status.transactions),
      charts: charts(activity.seconds),
      keyspaces: keyspaces(status, load),
      keys: await readHotKeys(),
      processes: [...processes(running.processes), ...rules(status.rules)],
      workflows: [...workflows(status.workflows), ...migrations(status.migrations)],
      streams: streams(status.streams),
      shapes: shapes(activity.shapes),
      tables: tables(load.tables),
      events: events(activity.events),
    };
  } catch (error) {
    parts = { summary: [element("b", "bad", `The gate does not answer, so this is out of date (${error.message})`)] };
  }
  parts.summary.unshift(element("h1", "", "shardgate"));
  // Drawing anew would take away text that is being selected.
  if (getSelection().isCollapsed) {
    for (const [id, nodes] of Object.entries(parts)) draw(document.getElementById(id), nodes);
  }
  setTimeout(refresh, 1000);
}

/** Tables that have been scrolled sideways stay so. */
function draw(section, nodes) {
  const scrollers = () => [...section.querySelectorAll(".scroller")];
  const offsets = scrollers().map((node) => node.scrollLeft);
  section.replaceChildren(...nodes);
  for (const [index, node] of scrollers().entries()) node.scrollLeft = offsets[index] ?? 0;
}

document.getElementById("token").addEventListener("submit", (event) => {
  event.preventDefault();
  Object.assign(access, { token: event.target.elements.token.value.trim(), isRefused: false });
});

refresh();
