// The generated CUDA, each distinct kernel once.

function kernelsView() {
  const steps = doc.kernels.map(() => []);
  for (const step of doc.steps) for (const k of new Set(step.kernels)) steps[k].push(step);
  const code = el("div.page");
  const cards = doc.kernels.map((k) => {
    const first = steps[k.id][0];
    return button("card", () => focus(k), el("span.tally", `× ${steps[k.id].length}`), el("b", k.name), el("div.dim", `step ${first.id}, ${first.name}`));
  });

  function focus(kernel) {
    cards.forEach((card, i) => card.classList.toggle("blue", i === kernel.id));
    cards[kernel.id].scrollIntoView({ block: "nearest" });
    const links = steps[kernel.id].map((s) => button("link", () => show("Steps", s), String(s.id)));
    code.replaceChildren(el("div", el("span.key", "Steps"), links), el("pre", kernel.source),
      el("p.dim", "fusegraph explain -dump writes the headers that it includes."));
  }
  focus(doc.kernels[0]);
  return { root: el("div.kernels", el("aside", cards), code), focus };
}
