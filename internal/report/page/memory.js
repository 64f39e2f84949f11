// The memory plan: each temporary is a box, as wide as its life and as tall as its size.

const describeBuffer = (b) => `b${b.id} ${visible(b.name)}: ${bytes(b.bytes)} of ${b.dtype}, steps ${b.first} to ${b.last}`;

function arenaChart(temporaries) {
  const side = 1000; // coordinates in bytes would exceed what browsers draw exactly
  const x = (step) => (side * step) / doc.steps.length;
  const y = (offset) => (side * offset) / doc.arenaBytes;
  const chart = shape("svg", { viewBox: `0 0 ${side} ${side}`, preserveAspectRatio: "none", class: "arena", role: "img", "aria-label": "The arena over the steps" });
  const caption = el("p.dim", "Point at a box to name it, and click it for the step that writes it.");
  for (const b of temporaries) {
    const box = shape("rect", { x: x(b.first), width: x(b.last + 1 - b.first), y: side - y(b.offset + b.bytes), height: y(b.bytes) });
    box.addEventListener("pointerenter", () => (caption.textContent = describeBuffer(b)));
    box.addEventListener("click", () => show("Steps", doc.steps[b.first]));
    chart.append(box);
  }
  return [
    el("h2", `The arena: ${bytes(doc.arenaBytes)} hold ${bytes(sum(temporaries, (b) => b.bytes))} of temporaries`),
    el("div.axis", bytes(doc.arenaBytes)), chart, el("div.axis", el("span", "step 0"), el("span", `step ${doc.steps.length - 1}`)), caption,
  ];
}

function memoryView() {
  const storage = (b) => (b.resident ? "resident " : "") + b.home;
  const temporaries = doc.buffers.filter((b) => b.home === "arena");
  const classes = table(["Storage class", "Buffers#", "Memory#", "Share"], groupBy(doc.buffers, storage), (all) => {
    const size = all[0].home === "arena" ? doc.arenaBytes : sum(all, (b) => b.bytes);
    return [storage(all[0]), count(all.length), bytes(size), bar(size / doc.peakBytes, percent(size / doc.peakBytes))];
  });
  const largest = table(["Buffer#", "Node", "Type", "Size#", "Storage class", "Offset#", "Steps#"], [...doc.buffers].sort((a, b) => b.bytes - a.bytes), (b) =>
    [`b${b.id}`, chips(b.name ? [b.name] : []), b.dtype, bytes(b.bytes), storage(b), b.home === "arena" && count(b.offset), `${b.first} to ${b.last}`]);
  return { root: el("div.page", classes, temporaries.length > 0 && arenaChart(temporaries), el("h2", "Buffers, largest first"), largest) };
}
