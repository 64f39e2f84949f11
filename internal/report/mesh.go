package report

import (
	"fmt"
	"io"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/passes"
)

// Mesh says how the ranks communicate in one run.
type Mesh struct {
	Axes        string       `json:"axes"` // as in "dp=2 tp=4"
	Collectives []Collective `json:"collectives"`
	SentBytes   int          `json:"sentBytes"`

	sharding *passes.Partition
}

// Collective is a step that joins a group of ranks.
type Collective struct {
	Op    graph.Op `json:"op"`
	Axes  string   `json:"axes"`
	Step  int      `json:"step"`
	DType string   `json:"dtype"`
	Bytes int      `json:"bytes"` // of the larger of its operand and its result
	// SentBytes is the most that one rank sends, if the group is a ring.
	SentBytes int      `json:"sentBytes"`
	Cause     string   `json:"cause"`
	Names     []string `json:"names,omitempty"`
}

func meshOf(r *passes.Partition, p *plan.Plan) *Mesh {
	if r == nil {
		return nil
	}
	m := &Mesh{Axes: r.Mesh.String(), Collectives: []Collective{}, sharding: r}
	for i, step := range p.Steps {
		c, ok := step.Work.(*plan.Collective)
		if !ok {
			continue
		}
		bytes, why := max(c.In.Bytes(), c.Out.Bytes()), r.Collectives[c.Comm.Order]
		sent := sentInRing(c.Op, bytes, c.Comm.Ranks)
		m.Collectives = append(m.Collectives, Collective{c.Op, r.Mesh.Names(c.Axes), i, c.In.DType.String(), bytes, sent, why.Cause, why.Names})
		m.SentBytes += sent
	}
	return m
}

func sentInRing(op graph.Op, bytes, ranks int) int {
	switch others := bytes - bytes/ranks; op {
	case graph.Exchange:
		return bytes
	case graph.AllReduce:
		return 2 * others
	default:
		return others
	}
}

// Count is the number of collectives of an op. A nil mesh has none.
func (m *Mesh) Count(op graph.Op) (count int) {
	if m != nil {
		for _, c := range m.Collectives {
			if c.Op == op {
				count++
			}
		}
	}
	return count
}

// specs gives the spec of each of a node's results, or nil if all are replicated.
func (m *Mesh) specs(n *graph.Node) []string {
	if m == nil || !slices.ContainsFunc(n.Out, func(v *graph.Value) bool { return m.sharding.Values[v].Axes() != nil }) {
		return nil
	}
	return lists.Map(n.Out, func(v *graph.Value) string { return m.sharding.Mesh.Format(m.sharding.Values[v], v.Shape) })
}

// WriteMesh writes a line for each sharded input, output, matmul and fused node, and for each collective.
func (s *Subject) WriteMesh(w io.Writer) {
	m := s.Mesh
	if m == nil {
		return
	}
	fmt.Fprintln(w, "mesh:", m.Axes)
	line := func(what string, v *graph.Value) {
		if specs := m.specs(v.Node); specs != nil {
			fmt.Fprintf(w, "sharded %s: %v as %s%s\n", what, v.Type, specs[v.Index], lastName(v.Node.Names))
		}
	}
	for _, v := range s.After.Inputs {
		line("input", v)
	}
	for _, n := range s.After.Nodes {
		if n.Op == graph.MatMul || n.Op.Class() == graph.Composite {
			line(string(n.Op), n.Out[0])
		}
	}
	for _, v := range s.After.Outputs {
		line("output", v)
	}
	for _, c := range m.Collectives {
		fmt.Fprintf(w, "%s over %s: %d bytes of %s: %s%s\n", c.Op, c.Axes, c.Bytes, c.DType, c.Cause, lastName(c.Names))
	}
	fmt.Fprintf(w, "%d collectives, in which a rank sends %.1f MiB\n", len(m.Collectives), float64(m.SentBytes)/(1<<20))
}

func lastName(names []string) string {
	if len(names) == 0 {
		return ""
	}
	return fmt.Sprintf(" [%q]", names[len(names)-1])
}
