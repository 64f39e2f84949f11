package recurrence

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// maxUsers is how many users of a value are tried, which keeps the work for each node constant.
const maxUsers = 16

// batch is nodes, one from each step, that become one. Its result has the steps along a first axis.
type batch struct {
	nodes  []*graph.Node
	series *series // nil if it only continues other batches
	result *graph.Value
}

// lane is a node's place in a batch.
type lane struct {
	*batch
	index int
}

// batcher merges the steps of independent series, and then those of the work that follows them.
// That work reads only batches and early values, so merging it forms no cycle.
type batcher struct {
	*rewriter
	loops  *loops
	lanes  serial.Map[*graph.Node, lane]
	stacks map[*graph.Value][]knownStack // by the first value
}

type knownStack struct {
	values []*graph.Value
	result *graph.Value
}

func batchSteps(l *loops) (*graph.Graph, error) {
	c := &batcher{rewriter: newRewriter(l.g), loops: l, stacks: map[*graph.Value][]knownStack{}}
	free := l.independent()
	slices.SortStableFunc(free, func(s, t *series) int { return older(s.steps[0].Out[0], t.steps[0].Out[0]) })
	for _, s := range free {
		c.add(&batch{nodes: c.inOrder(s), series: s})
	}
	return c.run(func(n *graph.Node) *graph.Value {
		if at := c.lanes.Get(n); at.batch != nil {
			return c.entry(c.resultOf(at.batch), at.index)
		}
		return c.regrouped(lists.GroupBy(c.terms(n), func(v *graph.Value) *batch { return c.lanes.Get(v.Node).batch }), c.sumOfLanes)
	})
}

// inOrder sorts s's steps as their operands lie, so that those need no copy.
func (c *batcher) inOrder(s *series) []*graph.Node {
	type position struct {
		base   *graph.Value
		offset int
	}
	positions := map[*graph.Node]position{}
	for _, n := range s.steps {
		base, at := view.Of(n.In[1-s.side], view.All)
		if base.Node.Op == graph.Convert || base.Node.Op == graph.Dropout {
			base, at = view.Of(base.Node.In[0], view.All)
		}
		positions[n] = position{base, at.Offset}
		if from := c.lanes.Get(base.Node); from.batch != nil {
			positions[n] = position{from.nodes[0].Out[0], from.index}
		}
	}
	return slices.SortedStableFunc(slices.Values(s.steps), func(n, m *graph.Node) int {
		return cmp.Or(older(positions[n].base, positions[m].base), cmp.Compare(positions[n].offset, positions[m].offset))
	})
}

// add takes a batch, and then all that can continue it.
func (c *batcher) add(b *batch) {
	for i, n := range b.nodes {
		c.lanes.Set(n, lane{b, i})
	}
	for _, user := range c.usersOf(b.nodes[0]) {
		if nodes := c.counterparts(user, b); nodes != nil {
			c.add(&batch{nodes: nodes})
		}
	}
}

func (c *batcher) usersOf(n *graph.Node) []*graph.Node {
	users := c.users.Get(n.Out[0])
	return users[:min(len(users), maxUsers)]
}

// counterparts returns first, which uses the first node of b, and what does the same in each other step; or nil.
func (c *batcher) counterparts(first *graph.Node, b *batch) []*graph.Node {
	if !stackable(first) {
		return nil
	}
	nodes := make([]*graph.Node, len(b.nodes))
	for i, from := range b.nodes {
		users := c.usersOf(from)
		k := slices.IndexFunc(users, func(n *graph.Node) bool {
			return (i > 0 || n == first) && c.lanes.Get(n).batch == nil && alike(first, n) && c.loops.facts.At(n).trained == c.loops.facts.At(first).trained &&
				slices.EqualFunc(first.In, n.In, func(v, w *graph.Value) bool { return c.correspond(v, w, i, len(nodes)) })
		})
		// Gates that are cut apart in their steps have gradients that lie side by side, as the recurrent product's do.
		if k < 0 || first.Op == graph.Slice && c.loops.facts.At(users[k]).feeds {
			return nil
		}
		nodes[i] = users[k]
	}
	return nodes
}

// correspond reports whether w can be to step i, of so many, what v is to the first.
func (c *batcher) correspond(v, w *graph.Value, i, steps int) bool {
	if at := c.lanes.Get(v.Node); at.batch != nil {
		return at.index == 0 && len(at.nodes) == steps && at.nodes[i] == w.Node
	}
	return c.loops.early(v) && c.loops.early(w)
}

func (c *batcher) resultOf(b *batch) *graph.Value {
	if b.result != nil {
		return b.result
	}
	defer c.named(b.nodes...)()
	switch s := b.series; {
	case s == nil:
		b.result = c.applyToStacks(b.nodes)
	case s.multiplies():
		b.result = multiplyStacked(c.Builder, c.stack(operandsOf(b.nodes, 1-s.side)), c.image(s.weights()), s.side)
	default:
		b.result = gatherStacked(c.Builder, c.image(s.weights()), c.stack(operandsOf(b.nodes, 1)), b.nodes[0].Axes[0])
	}
	return b.result
}

func (c *batcher) applyToStacks(nodes []*graph.Node) *graph.Value {
	return applyStacked(c.Builder, nodes[0], lists.Tabulate(len(nodes[0].In), func(i int) *graph.Value { return c.stack(operandsOf(nodes, i)) }))
}

// entry is one step's part of a stack.
func (c *batcher) entry(all *graph.Value, i int) *graph.Value {
	return c.Reshape(c.Slice(all, 0, i, 1, 1), all.Shape[1:]...)
}

// stack returns the copies of values, which have one type, along a new first axis.
func (c *batcher) stack(values []*graph.Value) *graph.Value {
	first := values[0]
	known := c.stacks[first]
	for _, s := range known[max(0, len(known)-maxUsers):] {
		if slices.Equal(s.values, values) {
			return s.result
		}
	}
	result := c.newStack(values)
	c.stacks[first] = append(c.stacks[first], knownStack{values, result})
	return result
}

func (c *batcher) newStack(values []*graph.Value) *graph.Value {
	first, nodes := values[0], nodesOf(values)
	all := func(holds func(v *graph.Value) bool) bool {
		return !slices.ContainsFunc(values, func(v *graph.Value) bool { return !holds(v) })
	}
	if b := c.lanes.Get(first.Node).batch; b != nil && slices.Equal(b.nodes, nodes) {
		return c.resultOf(b)
	}
	if all(func(v *graph.Value) bool { return v == first }) {
		return c.Broadcast(c.image(first), stacked(len(values), first.Shape))
	}
	// What prepares a step's input or labels is computed anew, for all steps.
	prepares := func(v *graph.Value) bool { return c.loops.early(v) && !c.loops.of(v).mixed && v.Node.Op != graph.Slice }
	if stackable(first.Node) && all(func(v *graph.Value) bool {
		return alike(first.Node, v.Node) && (v.Node.Op == graph.Reshape || prepares(v))
	}) {
		defer c.named(nodes...)()
		return c.applyToStacks(nodes)
	}
	if rows := rowsTaken(nodes); rows != nil {
		indices := c.Const(graph.NewTensor(graph.Type{DType: graph.I64, Shape: graph.Shape{len(rows), 1}}, rows))
		return gatherStacked(c.Builder, c.image(first.Node.In[0]), indices, 0)
	}
	return c.concat(lists.Map(values, c.image), first.Shape)
}

// rowsTaken returns the row that each node slices from one table, unless those are evenly spaced, and so a view.
func rowsTaken(nodes []*graph.Node) []float64 {
	rows, even := make([]float64, len(nodes)), true
	for i, n := range nodes {
		if n.Op != graph.Slice || n.In[0] != nodes[0].In[0] || !n.Type.DType.IsFloat() || n.Type.Rank() == 0 ||
			!slices.Equal(n.Type.Shape, n.In[0].Shape.With(0, 1)) || slices.ContainsFunc(n.Step[1:], func(step int) bool { return step != 1 }) {
			return nil
		}
		rows[i] = float64(n.Start[0])
		even = even && (i < 2 || rows[i]-rows[i-1] == rows[1]-rows[0])
	}
	if even {
		return nil
	}
	return rows
}

// sumOfLanes returns the sum of terms, such as the steps' losses, if they are all of one batch's.
func (c *batcher) sumOfLanes(terms []*graph.Value) *graph.Value {
	b := c.lanes.Get(terms[0].Node).batch
	if b == nil || len(terms) != len(b.nodes) || len(lists.Unique(slices.Clone(terms))) != len(terms) {
		return nil
	}
	return c.Reshape(c.Reduce(graph.ReduceSum, c.resultOf(b), 0), terms[0].Shape...)
}
