package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

type conversion struct {
	from *plan.Buffer
	to   graph.DType
}

// operand returns a load of v with the element type d and a memref that suits.
// A row-major memref must suit.
func (c *cutter) operand(v *graph.Value, d graph.DType, suits func(e *expr) bool) *expr {
	e := c.exprs.Get(v)
	if e.kind == plan.Load && suits(e) {
		if e.at.buffer.DType == d {
			return e
		}
		// Converting the whole buffer serves every view of it, and keeps windows and broadcasts as strides.
		if e.from.at.whole() {
			s := c.convert(e.from, d)
			return &expr{kind: plan.Load, from: s, at: memref{s.at.buffer, e.at.Affine}}
		}
	}
	return c.copyOf(v, d)
}

func (c *cutter) convert(s *stored, d graph.DType) *stored {
	from := s.at.buffer
	key := conversion{from, d}
	if c.converted[key] != nil {
		return c.converted[key]
	}
	to := &plan.Buffer{Name: from.Name, DType: d, Len: from.Len}
	result := &stored{at: dense(to, to.Len), windowed: s.windowed}
	flat := graph.Type{DType: from.DType, Shape: graph.Shape{from.Len}}
	if from.Class == plan.Constant {
		values := graph.Tensor{Type: flat, Bytes: from.Data}.Float64s()
		to.Class, to.Data = plan.Constant, graph.NewTensor(graph.Type{DType: d, Shape: flat.Shape}, values).Bytes
	} else {
		flat.DType = graph.F32 // only float32 values have several storage types
		result.writers = []*fusionNode{c.newNode(&graph.Value{Type: flat}, load(s), destination{at: result.at})}
	}
	c.converted[key] = result
	return result
}

// wholeOperand returns a load of v that fills its buffer.
func (c *cutter) wholeOperand(v *graph.Value, d graph.DType) *expr {
	return c.operand(v, d, func(e *expr) bool { return e.at.whole() })
}

// held is the element type in which v is stored now, or would be.
func (c *cutter) held(v *graph.Value) graph.DType {
	if e := c.exprs.Get(v); e.kind == plan.Load {
		return e.at.buffer.DType
	}
	return c.storage(v)
}

// addWork adds a fusion node that runs w, which writes the results of the current node at the given destinations.
func (c *cutter) addWork(w plan.Work, reads []*expr, results ...destination) {
	p := &fusionNode{source: c.node, work: w, reads: reads}
	for i, dst := range results {
		p.after = append(p.after, dst.after...)
		c.exprs.Set(c.node.Out[i], load(&stored{at: dst.at, writers: []*fusionNode{p}}))
	}
	c.nodes = append(c.nodes, p)
}

func (c *cutter) host(n *graph.Node) {
	tensors := func(values []*graph.Value, data [][]byte) []graph.Tensor {
		return lists.Tabulate(len(values), func(i int) graph.Tensor { return graph.Tensor{Type: values[i].Type, Bytes: data[i]} })
	}
	work := &plan.Host{Name: n.Host.Name(), Do: func(in, out [][]byte) error {
		return n.Host.Do(tensors(n.In, in), tensors(n.Out, out))
	}}
	var reads []*expr
	for _, v := range n.In {
		e := c.wholeOperand(v, v.DType)
		reads, work.In = append(reads, e), append(work.In, e.at.buffer)
	}
	var results []destination
	for _, v := range n.Out {
		dst := c.fresh(v, v.DType)
		results, work.Out = append(results, dst), append(work.Out, dst.at.buffer)
	}
	c.addWork(work, reads, results...)
}

// collective adds a fusion node that follows the collective before it, so that no merge can reorder them.
func (c *cutter) collective(n *graph.Node) {
	x, out := n.In[0], n.Out[0]
	d := c.held(x)
	if isSum(n.Op) {
		d = c.storage(x)
	}
	in := c.wholeOperand(x, d)
	dst, placed := c.destinations[out]
	if !placed || !dst.at.whole() || dst.at.buffer.DType != d {
		dst = c.fresh(out, d)
	}
	for _, p := range slices.Backward(c.nodes) {
		if _, ok := p.work.(*plan.Collective); ok {
			dst.after = append(slices.Clip(dst.after), p)
			break
		}
	}
	c.addWork(&plan.Collective{Op: n.Op, Axes: n.Axes, Comm: n.Comm, In: in.at.buffer, Out: dst.at.buffer}, []*expr{in}, dst)
}
