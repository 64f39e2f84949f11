// How the graph is spread over a mesh: the collectives, and the spec of each sharded node.

function meshView() {
  const { axes, collectives, sentBytes } = doc.mesh;
  const lists = el("div");
  function fill(query) {
    const sharded = doc.after.filter((n) => n.specs && mentions(query, n.op, n.names, n.specs));
    lists.replaceChildren(
      el("h2", "Collectives"),
      table(["Step#", "Collective", "Mesh axes", "Type", "Size#", "Sent#", "Cause", "Node"],
        collectives.filter((c) => mentions(query, c.op, c.axes, c.cause, c.names)), (c) => [
          button("link", () => show("Steps", doc.steps[c.step]), String(c.step)), c.op, visible(c.axes), c.dtype,
          bytes(c.bytes), bytes(c.sentBytes), visible(c.cause), chips(c.names?.slice(-1)),
        ]),
      el("h2", "Sharded nodes"),
      table(["Row#", "Op", "Type", "Spec", "Node"], sharded, (n) =>
        [String(n.id), n.op, n.types.join(" "), visible(n.specs.join(" ")), chips(n.names?.slice(-1))]));
  }
  fill("");
  const summary = `The mesh is ${visible(axes)}. In one run a rank sends ${bytes(sentBytes)}, if each group of ranks is a ring.`;
  return { root: el("div.page", el("p", summary), el("div.tools", searchBox("Filter by op, mesh axis or node name", fill)), lists) };
}
