// The steps of the plan, with their times if a run was profiled.

const timeOf = (step) => step.timing?.micros ?? 0;

function titleOf({ name, gradient }) {
  if (!gradient) return name;
  return (gradient.of ? `gradient of ${gradient.of}` : "gradient") + (gradient.for ? `, for ${visible(gradient.for.join(", "))}` : "");
}

const buffersOf = (step) => [...(step.reads ?? []), ...(step.writes ?? [])].map((i) => doc.buffers[i]);

function achieved(timing) {
  if (!timing?.bytes || !timing.micros) return "";
  const seconds = timing.micros / 1e6;
  return timing.operations && timing.bound !== "memory" ? rate(timing.operations / seconds, "FLOP") : rate(timing.bytes / seconds, "B");
}

function profileNote() {
  const run = doc.profile;
  if (!run) return "Machine.Profile adds each step's time.";
  if (!run.card) return `The steps took ${duration(run.micros)} in one run.`;
  const rates = Object.entries(run.operationsPerSecond ?? {}).map(([type, x]) => `, ${rate(x, "FLOP")} in ${type}`);
  return `The steps took ${duration(run.micros)} on ${run.card}, each alone and with a cold L2 cache. ` +
    `Measured ceilings: ${rate(run.bytesPerSecond, "B")}${rates.join("")}.`;
}

function timeByName() {
  const kindOf = (step) => step.name + (step.gradient ? ", backward" : "");
  const groups = groupBy(doc.steps, kindOf).sort((a, b) => sum(b, timeOf) - sum(a, timeOf));
  return table(["Kind of step", "Steps#", "Time#", "Share of the run"], groups, (steps) => {
    const share = sum(steps, timeOf) / (doc.profile.micros || 1);
    return [kindOf(steps[0]), count(steps.length), duration(sum(steps, timeOf)), bar(share, percent(share))];
  });
}

function stepSummary(step, open) {
  const names = byRelevance(step.names);
  const fold = el("details", el("summary", el("b", titleOf(step)), " ", step.gradient && el("span.dim", step.name + " "),
    chips(names.slice(0, 2)), names.length > 2 && el("span.dim", ` and ${names.length - 2} more`)));
  const buffers = (ids = []) => ids.map((i) => el("code.name", `b${i} ${visible(doc.buffers[i].names[0] ?? "")}`));
  fold.addEventListener("toggle", () => fold.append(
    el("div", el("span.key", "Nodes"), chips(names)), el("div", el("span.key", "Reads"), buffers(step.reads)),
    el("div", el("span.key", "Writes"), buffers(step.writes)),
    ...(step.declined ?? []).map((r) => el("div", el("span.key", "Declined"), visible(`${r.name}: ${r.reason}`))), el("pre", step.work)), { once: true });
  fold.open = open;
  return fold;
}

function family(step) {
  const detail = [!step.library && step.variant, step.tuned && "tuned"].filter(Boolean).join(", ");
  return el("div", step.family ?? "", detail && el("div.dim", detail));
}

function stepsView() {
  const run = doc.profile;
  const longest = doc.steps.reduce((most, s) => Math.max(most, timeOf(s)), 0);
  const columns = [
    ["Step#", (s) => String(s.id)],
    ["Work", stepSummary],
    doc.device !== "cpu" && ["Family", family],
    doc.device !== "cpu" && ["Kernels", (s) => (s.kernels ?? []).map((k) => button("link", () => show("CUDA", doc.kernels[k]), doc.kernels[k].name))],
    ["Launches#", (s) => String(s.launches)],
    run && ["Time", (s) => bar(timeOf(s) / (longest || 1), duration(timeOf(s)))],
    run?.card && ["Rate#", (s) => achieved(s.timing)],
    run?.card && ["Share of ceiling", (s) => s.timing?.share && bar(s.timing.share, `${percent(s.timing.share)} of ${s.timing.bound}`)],
  ].filter(Boolean);

  const list = el("div");
  const fill = (steps, open) => list.replaceChildren(table(columns.map((c) => c[0]), steps, (s) => columns.map((c) => c[1](s, open))));
  const slowest = Object.assign(el("input"), { type: "checkbox" });
  const search = searchBox("Filter by step, node, buffer or weight", refill);
  function refill() {
    const steps = doc.steps.filter((s) => mentions(search.value.toLowerCase(), s.name, titleOf(s), s.names, buffersOf(s).flatMap((b) => [`b${b.id}`, b.name])));
    fill(slowest.checked ? steps.sort((a, b) => timeOf(b) - timeOf(a)) : steps, false);
  }
  slowest.addEventListener("change", refill);
  refill();
  return {
    root: el("div.page", el("p", profileNote()), run && timeByName(), el("div.tools", search, run && el("label", slowest, " Slowest first")), list),
    focus(step, from) {
      search.value = "";
      fill([step], true);
      list.append(el("div.more", button("link", () => show(from), `Back to ${from}`), button("link", refill, "Show all steps")));
      list.querySelector("summary").focus();
      list.scrollIntoView({ block: "nearest" });
    },
  };
}
