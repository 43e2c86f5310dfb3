// What the page is made of. Every text goes in as a text node, never as markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

export const span = (className, ...text) => element("span", className, ...text);
export const row = (...children) => element("div", "row", ...children);
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (share) => `${Math.round(share * 100)}%`;
export const lag = (seconds) => (seconds == null ? "lag ?" : `lag ${number(seconds)} s`);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function table(title, header, rows) {
  const line = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  const body = element("table", "", line("th", header), rows.map((cells) => line("td", cells)));
  return rows.length ? [element("h2", "", title), element("div", "scroller", body)] : [];
}
