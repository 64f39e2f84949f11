// The memory plan: each temporary is a box, as wide as its life and as tall as its size.

const describeBuffer = (b) => `b${b.id} ${visible(b.names.join(", "))}: ${bytes(b.bytes)} of ${b.dtype}, steps ${b.first} to ${b.last}`;

// The step at which the most bytes of temporaries are alive.
function peakOf(temporaries) {
  const change = new Array(doc.steps.length + 1).fill(0);
  for (const b of temporaries) {
    change[b.first] += b.bytes;
    change[b.last + 1] -= b.bytes;
  }
  let alive = 0;
  const totals = change.map((bytes) => (alive += bytes));
  const step = totals.reduce((best, total, i) => (total > totals[best] ? i : best), 0);
  return { step: doc.steps[step], bytes: totals[step], holds: (b) => !["arena", "borrowed"].includes(b.home) || (b.first <= step && step <= b.last) };
}

function arenaChart(temporaries, peak) {
  const side = 1000; // coordinates in bytes would exceed what browsers draw exactly
  const x = (step) => (side * step) / doc.steps.length;
  const y = (offset) => (side * offset) / doc.arenaBytes;
  const chart = shape("svg", { viewBox: `0 0 ${side} ${side}`, preserveAspectRatio: "none", class: "arena", role: "group", "aria-label": "The arena over the steps" });
  const caption = el("p.dim", "Point at a box or tab to it to name it, and press it for the step that writes it.");
  for (const b of temporaries) {
    const box = shape("rect", { x: x(b.first), width: x(b.last + 1 - b.first), y: side - y(b.offset + b.bytes), height: y(b.bytes) });
    box.classList.toggle("peak", peak.holds(b));
    box.setAttribute("aria-label", describeBuffer(b));
    for (const event of ["pointerenter", "focus"]) box.addEventListener(event, () => (caption.textContent = describeBuffer(b)));
    chart.append(pressable(box, () => show("Steps", doc.steps[b.first])));
  }
  chart.append(shape("line", { x1: x(peak.step.id + 0.5), x2: x(peak.step.id + 0.5), y1: 0, y2: side }));
  return [
    el("h2", `The arena: ${bytes(doc.arenaBytes)} hold ${bytes(sum(temporaries, (b) => b.bytes))} of temporaries`),
    el("p", `The peak is ${bytes(peak.bytes)} in ${count(temporaries.filter(peak.holds).length)} temporaries, at step `,
      button("link", () => show("Steps", peak.step), `${peak.step.id} ${titleOf(peak.step)}`)),
    el("div.axis", bytes(doc.arenaBytes)), chart, el("div.axis", el("span", "step 0"), el("span", `step ${doc.steps.length - 1}`)), caption,
  ];
}

function memoryView() {
  const storage = (b) => (b.home === "borrowed" ? "in an output, before that is written" : (b.resident ? "resident " : "") + b.home);
  const temporaries = doc.buffers.filter((b) => b.home === "arena" && b.first <= b.last);
  const peak = temporaries.length > 0 && peakOf(temporaries);
  const classes = table(["Storage class", "Buffers#", "Memory#", "Share"], groupBy(doc.buffers, storage), (all) => {
    const size = { arena: doc.arenaBytes, borrowed: 0 }[all[0].home] ?? sum(all, (b) => b.bytes);
    return [storage(all[0]), count(all.length), bytes(size), bar(size / doc.peakBytes, percent(size / doc.peakBytes))];
  });
  const list = el("div");
  const atPeak = Object.assign(el("input"), { type: "checkbox", checked: Boolean(peak) });
  const search = searchBox("Filter by buffer or node name", refill);
  function refill() {
    const shown = doc.buffers.filter((b) => (!atPeak.checked || peak.holds(b)) && mentions(search.value.toLowerCase(), `b${b.id}`, b.names));
    list.replaceChildren(table(["Buffer#", "Node", "Type", "Size#", "Storage class", "Offset#", "Steps#"], shown.sort((a, b) => b.bytes - a.bytes), (b) => [
      b.writer ? button("link", () => show("Steps", b.writer), `b${b.id}`) : `b${b.id}`,
      chips(b.names), b.dtype, bytes(b.bytes), storage(b), b.home === "arena" && count(b.offset), `${b.first} to ${b.last}`,
    ]));
  }
  atPeak.addEventListener("change", refill);
  refill();
  return {
    root: el("div.page", classes, peak && arenaChart(temporaries, peak), el("h2", "Buffers, largest first"),
      el("div.tools", search, peak && el("label", atPeak, " Only those alive at the peak")), list),
  };
}
