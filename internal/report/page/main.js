// The heading and the tabs. A view is built when it is first shown, and the URL's fragment names it.

const tabs = new Map([
  ["Graph", graphView],
  doc.steps.length > 0 && ["Steps", stepsView],
  doc.buffers.length > 0 && ["Memory", memoryView],
  doc.mesh && ["Mesh", meshView],
  doc.kernels.length > 0 && ["CUDA", kernelsView],
].filter(Boolean).map(([name, build]) => [name, { build, button: button("tab", () => show(name), name) }]));

let current;

function show(name, item) {
  const chosen = tabs.get(name) ?? tabs.get("Graph");
  if (!chosen.view) {
    chosen.view = chosen.build();
    document.getElementById("views").append(chosen.view.root);
  }
  for (const tab of tabs.values()) {
    tab.button.ariaCurrent = String(tab === chosen);
    tab.view?.root.classList.toggle("away", tab !== chosen);
  }
  if (item) chosen.view.focus(item, current);
  current = tabs.has(name) ? name : "Graph";
  if (name) location.hash = name;
}

function heading() {
  const fused = doc.remarks.filter(isFusion).length;
  const split = doc.remarks.filter(isSplit).length;
  const figures = [
    ["fusions", count(fused - split)],
    split > 0 && ["run as separate steps", count(split)],
    ["near misses", count(doc.remarks.length - fused)],
    ["launches", count(doc.launches)],
    ["memory", bytes(doc.peakBytes)],
    doc.profile && ["in steps", duration(doc.profile.micros)],
  ].filter(Boolean);
  document.getElementById("figures").append(...figures.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
  document.getElementById("device").append([doc.device, doc.profile?.card, doc.precision, doc.note].filter(Boolean).join(" · "));
  document.getElementById("tabs").append(...[...tabs.values()].map((tab) => tab.button));
}

heading();
show(location.hash.slice(1));
addEventListener("hashchange", () => show(location.hash.slice(1)));
