// A graph is drawn like a commit history: a row for each node, and a lane for
// each value that is still needed. That takes linear time, and only the rows in
// view exist, so depth costs nothing.

const ROW = 22;
const LANE = 11;
const LANES = 10;
const REACH = 80; // a user further away than this many rows gets no line

const isFusion = (remark) => remark.kind === "fused";
const isSplit = (remark) => remark.split !== undefined;
const remarksOf = (node) => (node.remarks ?? []).map((r) => doc.remarks[r]);

function hue(remark) {
  if (!isFusion(remark)) return "miss";
  return { attention: "blue", dual_gemm_glu: "green", residual_dropout_bias: "violet" }[remark.rule] ?? "teal";
}

function layOut(nodes) {
  for (const node of nodes) {
    node.users = [];
    node.end = node.id;
    for (const i of new Set(node.in)) {
      nodes[i].users.push(node.id);
      if (node.id - i <= REACH) nodes[i].end = node.id;
    }
  }
  const busyUntil = new Array(LANES).fill(-1);
  for (const node of nodes) {
    const free = busyUntil.findIndex((end) => end <= node.id);
    node.lane = free < 0 ? LANES : free;
    if (free < 0) node.end = node.id; // it has no lane, so only its users' rows name it
    else busyUntil[free] = node.end;
  }
}

class Pane {
  constructor(title, nodes, onPick) {
    layOut(nodes);
    Object.assign(this, { nodes, onPick, marked: new Set() });
    this.indent = LANE * (2 + nodes.reduce((most, n) => Math.max(most, n.lane), 0));
    this.sheet = el("div.sheet");
    this.sheet.style.height = nodes.length * ROW + "px";
    this.port = el("div.port", this.sheet);
    this.port.tabIndex = 0;
    this.port.ariaLabel = `${title}: the arrow keys pick a node`;
    this.port.addEventListener("keydown", (event) => this.move(event));
    this.port.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.port);
    this.root = el("section.pane", el("h2", title, el("span.dim", ` ${count(nodes.length)} nodes`)), this.port);
  }

  // Rows come and go as the pane scrolls, so it keeps the focus itself, as a list box does.
  move(event) {
    const page = Math.floor(this.port.clientHeight / ROW);
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (by === undefined || this.nodes.length === 0) return;
    event.preventDefault();
    const [from] = this.marked;
    this.onPick(this, this.nodes[Math.min(Math.max((from?.id ?? -1) + by, 0), this.nodes.length - 1)]);
  }

  // Marks the nodes that pass a test, and brings one of them into view.
  mark(test, { scroll = true } = {}) {
    const found = this.nodes.filter(test);
    this.marked = new Set(found);
    if (scroll && found.length > 0) {
      const rows = this.port.clientHeight / ROW;
      const near = found.filter((n) => n.id - found[0].id < rows - 2);
      this.port.scrollTop = ROW * Math.round((near[0].id + near.at(-1).id - rows) / 2);
    }
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.port.scrollTop / ROW) - 4, 0);
    const end = first + Math.ceil(this.port.clientHeight / ROW) + 8;
    const shown = this.nodes.slice(first, end);
    const lines = shape("svg", { width: this.indent, height: shown.length * ROW });
    lines.style.top = first * ROW + "px";
    const x = (n) => LANE * (n.lane + 1);
    const y = (n) => ROW * (n.id - first + 0.5);
    for (const from of this.nodes.slice(Math.max(first - REACH, 0), end)) {
      for (const to of from.users.filter((u) => u <= from.end).map((u) => this.nodes[u])) {
        const bend = y(to) - ROW / 2;
        lines.append(shape("path", { d: `M${x(from)} ${y(from)}V${y(to) - ROW}C${x(from)} ${bend} ${x(to)} ${bend} ${x(to)} ${y(to)}` }));
      }
    }
    for (const n of shown) lines.append(shape("circle", { cx: x(n), cy: y(n), r: 3, class: n.in ? "" : "leaf" }));
    this.sheet.replaceChildren(...shown.map((n) => this.row(n)), lines);
  }

  row(node) {
    const remarks = remarksOf(node);
    const fusion = remarks.find(isFusion);
    const row = el("div.row",
      el("span.id", String(node.id)),
      el("span.op", el("b", node.op), node.in && el("span.dim", `(${node.in.join(", ")})`), node.output && el("span.tag", "output")),
      el("span.label", visible(byRelevance(node.names)[0] ?? "")),
      el("span.dim.type", node.types[0]));
    if (fusion) row.classList.add(hue(fusion));
    row.classList.toggle("missed", !remarks.every(isFusion));
    row.classList.toggle("marked", this.marked.has(node));
    Object.assign(row.style, { top: node.id * ROW + "px", paddingLeft: this.indent + "px" });
    row.addEventListener("click", () => this.onPick(this, node, { scroll: false }));
    return row;
  }
}

// A dropout's ordinal is all that tells one layer's fusion from the next.
const gist = (remark) => remark.split ?? (isFusion(remark) ? remark.detail?.replace(/ ?ordinal=\d+/, "") : remark.detail);

const stepsOf = (names = []) => doc.steps.filter((s) => s.names?.some((name) => names.includes(name)));

// What runs in place of a fusion that did not happen.
function costOf(remark) {
  const steps = isFusion(remark) && !isSplit(remark) ? [] : stepsOf(remark.names);
  if (steps.length === 0) return "";
  const written = sum([...new Set(steps.flatMap((s) => s.writes ?? []))], (i) => doc.buffers[i].bytes);
  return `Its nodes are in ${count(steps.length)} of the steps, which write ${bytes(written)}` + (doc.profile ? ` and take ${duration(sum(steps, timeOf))}.` : ".");
}

// Equal remarks, as a model's layers give, share a card that steps through them.
function remarkCard(group, show) {
  const { kind, rule } = group[0];
  const detail = gist(group[0]);
  const names = el("div.names", isFusion(group[0]) ? [] : chips(group[0].names));
  const tally = el("span.tally", group.length > 1 ? `× ${group.length}` : "");
  let at = -1;
  function next() {
    at = (at + 1) % group.length;
    if (group.length > 1) tally.textContent = `${at + 1} of ${group.length}`;
    if (!isFusion(group[0])) names.replaceChildren(...chips(group[at].names));
    show(group[at]);
  }
  return button("card." + hue(group[0]), next,
    el("div", tally, el("b", rule), kind === "pending" && el("span.tag", kind)), detail && el("div.reason", visible(detail)), names);
}

function sidebar(show) {
  const side = el("aside");
  function section(title, items, render) {
    if (items.length === 0) return;
    const list = el("div");
    side.append(el("h2", title), list, paged(list, items, render));
  }
  const groups = groupBy(doc.remarks, (r) => JSON.stringify([r.kind, r.rule, isSplit(r), gist(r)]));
  section("Fused", groups.filter((g) => isFusion(g[0]) && !isSplit(g[0])), (g) => remarkCard(g, show));
  section("Matched, but run as separate steps", groups.filter((g) => isSplit(g[0])), (g) => remarkCard(g, show));
  section("Near misses", groups.filter((g) => !isFusion(g[0])), (g) => remarkCard(g, show));
  section("Host ops", doc.hostOps ?? [], (op) => el("div.card", el("b", visible(op.name)), el("div.names", chips(op.names))));
  section("FP8", doc.fp8 ?? [], (text) => el("div.card", visible(text)));
  if (!side.firstChild) side.append(el("p.dim", "No pattern was fused, and none came close."));
  return side;
}

function graphView() {
  const panes = [new Pane("Before", doc.before, pick), new Pane("After", doc.after, pick)];
  const details = el("div.details", el("span.dim", "Pick a node, a fusion or a near miss to see it in both graphs."));
  const line = (title, parts) => parts.length > 0 && el("div", el("span.key", title), parts);
  const explain = (r) => isSplit(r)
    ? el("span", `${r.rule}: matched, but runs as separate steps: ${visible(r.split)} `)
    : el("span", `${r.rule}: ${r.kind}`, r.detail && (isFusion(r) ? " " : ": ") + visible(r.detail), " ");

  function showSteps(names) {
    return line("Steps", stepsOf(names).slice(0, 40).map((s) => button("link", () => show("Steps", s), `${s.id} ${titleOf(s)}`)));
  }

  function showRemark(remark) {
    for (const pane of panes) pane.mark((n) => n.remarks?.includes(remark.id));
    details.replaceChildren(el("div", el("div", el("b", explain(remark))), line("Cost", costOf(remark)), line("Nodes", chips(remark.names)), showSteps(remark.names)));
  }

  function pick(pane, node, how) {
    const shares = (n) => n.names?.some((name) => node.names?.includes(name)) || remarksOf(n).some((r) => node.remarks?.includes(r.id));
    for (const p of panes) p === pane ? p.mark((n) => n === node, how) : p.mark(shares);
    const links = (ids = []) => ids.slice(0, 40).map((i) => button("link", () => pick(pane, pane.nodes[i]), `${i} ${pane.nodes[i].op}`));
    details.replaceChildren(el("div",
      el("div", el("b", `${node.id} ${node.op} `), visible(node.attrs ?? ""), el("span.dim", " " + visible([...node.types, ...(node.specs ?? [])].join(" ")))),
      line("Nodes", chips(node.names)), line("Operands", links(node.in)), line("Users", links(node.users)),
      line("Remarks", remarksOf(node).map(explain)), showSteps(node.names)));
  }

  let found = [];
  let at = 0;
  const tally = el("span.dim");
  function visit(i) {
    at = i;
    tally.textContent = found.length > 0 ? `${at + 1} of ${found.length}; Enter for the next` : search.value && "no match";
    if (found.length > 0) pick(...found[at]);
  }
  const search = searchBox("Find a node by name or op", (query) => {
    found = panes.flatMap((pane) => pane.nodes.filter((n) => query && mentions(query, n.op, n.names)).map((n) => [pane, n]));
    visit(0);
  });
  search.addEventListener("keydown", (e) => e.key === "Enter" && visit((at + 1) % found.length));

  const side = sidebar(showRemark);
  side.prepend(search, tally);
  return { root: el("div.graph", side, panes.map((p) => p.root), details) };
}
