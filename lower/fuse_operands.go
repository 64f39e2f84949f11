package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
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

// step lowers a node that has a kind of step of its own.
func (c *cutter) step(n *graph.Node) bool {
	switch n.Op {
	case graph.MatMul:
		c.gemm(n)
	case graph.Attention:
		c.attention(n)
	case graph.AttentionGrad:
		c.attentionGrad(n)
	case graph.Gather, graph.Scatter:
		c.indexed(n)
	case graph.Overwrite:
		c.overwrite(n)
	case graph.Host:
		c.host(n)
	default:
		return false
	}
	return true
}

// addWork adds a fusion node that runs w, which writes the results of the current node at the given destinations.
func (c *cutter) addWork(w plan.Work, reads []*expr, results ...destination) {
	p := &fusionNode{source: c.node, work: w, reads: reads}
	for i, h := range results {
		p.after = append(p.after, h.after...)
		c.exprs.Set(c.node.Out[i], load(&stored{at: h.at, writers: []*fusionNode{p}}))
	}
	c.nodes = append(c.nodes, p)
}

// batched is the shape of t as one batch of matrices.
func batched(t graph.Type) graph.Shape {
	return graph.Shape{t.Shape[:t.Rank()-2].Len(), t.Dim(-2), t.Dim(-1)}
}

// matrix splits a memref into a batch of matrices of the shape of t's last two
// axes, and reports whether a BLAS could read it.
func matrix(a memref, t graph.Type) (m plan.Matrix, ok, simple bool) {
	axes, ok := a.Modes.Axes(batched(t))
	if !ok {
		return m, false, false
	}
	m = plan.Matrix{View: plan.View{Buffer: a.buffer, Offset: a.Offset, Rows: axes[1], Cols: axes[2]}, Batch: axes[0]}
	batch, oneBatch := m.Batch.Stride()
	row, oneRow := m.Rows.Stride()
	col, oneCol := m.Cols.Stride()
	lines := func(inner, outer, innerSize, outerSize int) bool {
		return (innerSize == 1 || inner == 1) && (outerSize == 1 || outer >= innerSize)
	}
	return m, true, oneBatch && oneRow && oneCol && batch >= 0 &&
		(lines(col, row, t.Dim(-1), t.Dim(-2)) || lines(row, col, t.Dim(-2), t.Dim(-1)))
}

func (c *cutter) gemm(n *graph.Node) {
	if c.quantizedGEMM(n) {
		return
	}
	convolution := slices.ContainsFunc(n.In, func(v *graph.Value) bool {
		return c.exprs.Get(v).kind == plan.Load && c.exprs.Get(v).from.windowed
	})
	d, exact := n.Out[0].DType, c.usage.analysis.Product(n)
	if !exact {
		d = c.narrow(d)
	}
	var operands [2]*expr
	for i, v := range n.In {
		read := func() *expr {
			return c.operand(v, d, func(e *expr) bool {
				_, ok, simple := matrix(e.at, v.Type)
				return simple || ok && convolution
			})
		}
		if i == 0 && !convolution {
			operands[i] = c.left.load(v, d, read)
		} else {
			operands[i] = read()
		}
	}
	c.addGEMM(n, operands[0], operands[1]).gemm.TF32 = c.opts.TF32 && d == graph.F32 && !exact
}

// leftOperand is the first operand of the last GEMM. If the next has the same,
// it shares any copy that was made, so that the two can still become one step.
type leftOperand struct {
	value *graph.Value
	read  *expr
}

func (l *leftOperand) load(v *graph.Value, d graph.DType, read func() *expr) *expr {
	if l.value != v || l.read.at.buffer.DType != d {
		*l = leftOperand{v, read()}
	}
	return l.read
}

// addGEMM adds the fusion node that multiplies two loads.
func (c *cutter) addGEMM(n *graph.Node, a, b *expr) *fusionNode {
	out := n.Out[0]
	p := c.newNode(out, &expr{kind: plan.Accumulator}, c.destinationFor(out, func(a memref) bool {
		m, _, simple := matrix(a, out.Type)
		stride, _ := m.Cols.Stride()
		return simple && stride <= 1
	}))
	p.reads, p.cols = []*expr{a, b}, out.Dim(-1)
	p.gemm = &plan.GEMM{Batch: batched(out.Type)[0], M: out.Dim(-2), N: out.Dim(-1), K: n.In[0].Dim(-1)}
	p.gemm.A, _, _ = matrix(a.at, n.In[0].Type)
	p.gemm.B, _, _ = matrix(b.at, n.In[1].Type)
	c.exprs.Set(out, p.result())
	return p
}

func (c *cutter) indexed(n *graph.Node) {
	out, axis := n.Out[0], n.Axes[0]
	data, indices := c.wholeOperand(n.In[0], c.held(n.In[0])), c.wholeOperand(n.In[1], graph.I64)
	h := c.destinationFor(out, memref.whole)
	x := plan.Indexed{
		Outer: out.Shape[:axis].Len(), Count: n.In[1].Len(), Inner: out.Shape[axis+1:].Len(), Indices: indices.at.buffer,
	}
	var work plan.Work
	if n.Op == graph.Gather {
		x.Size, x.Table, x.Selection = n.In[0].Dim(axis), data.at.buffer, h.at.buffer
		work = &plan.Gather{Indexed: x}
	} else {
		x.Size, x.Table, x.Selection = out.Dim(axis), h.at.buffer, data.at.buffer
		work = &plan.Scatter{Indexed: x, Deterministic: c.opts.Deterministic}
	}
	c.addWork(work, []*expr{data, indices}, h)
}

// reshaped returns the value that v is a reshape of, or v.
func reshaped(v *graph.Value) *graph.Value {
	for v.Node.Op == graph.Reshape {
		v = v.Node.In[0]
	}
	return v
}

// overwrite works on the table itself if that is an input which the result
// replaces and nothing else reads, and otherwise on a copy.
func (c *cutter) overwrite(n *graph.Node) {
	out, axis, table := n.Out[0], n.Axes[0], c.exprs.Get(n.In[0])
	input := reshaped(n.In[0])
	if input.Node.Op.Rounds() != 0 && c.usage.of(input).users == 1 { // that is how an input is held in 8 bits
		input = reshaped(input.Node.In[0])
	}
	if c.updates[out] != input || c.usage.of(input).users > 1 {
		table = c.copyOf(n.In[0], c.storage(out))
	}
	rows, indices := c.wholeOperand(n.In[1], c.held(n.In[1])), c.wholeOperand(n.In[2], graph.I64)
	c.addWork(&plan.Overwrite{Indexed: plan.Indexed{
		Outer: out.Shape[:axis].Len(), Size: out.Dim(axis), Count: n.In[2].Len(), Inner: out.Shape[axis+1:].Len(),
		Table: table.at.buffer, Selection: rows.at.buffer, Indices: indices.at.buffer,
	}}, []*expr{table, rows, indices}, destination{at: table.at})
}

func (c *cutter) host(n *graph.Node) {
	tensors := func(values []*graph.Value, data [][]byte) []graph.Tensor {
		out := make([]graph.Tensor, len(values))
		for i, v := range values {
			out[i] = graph.Tensor{Type: v.Type, Bytes: data[i]}
		}
		return out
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
		b := c.temporary(v, v.DType)
		results, work.Out = append(results, destination{at: dense(b, b.Len)}), append(work.Out, b)
	}
	c.addWork(work, reads, results...)
}
