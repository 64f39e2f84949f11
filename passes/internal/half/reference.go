package half

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// overflow is the least magnitude that rounds to infinity in FP16.
const overflow = 65520

// Reference is a Program's graph without the scale, to be run in float32. It tells an overflow
// from a result that is not finite in any precision, and gives the gradients that no scale suits.
type Reference struct {
	// Graph gives the original outputs that Outputs lists, and then a vector of readings.
	Graph   *graph.Graph
	Outputs []int

	read []*graph.Value // what the Program's Forward readings are of, and then the forward operands and results of matmuls
}

// NewReference takes the graph that p was made from.
func (p *Program) NewReference(g *graph.Graph) (r *Reference, err error) {
	r = &Reference{}
	r.Graph, err = graph.Build(func(b *graph.Builder) (outputs []*graph.Value) {
		var watched, multiplied []*graph.Value
		backward := afterSeeds(g)
		all := b.Inline(g, b.InputsLike(g), func(n *graph.Node, in []*graph.Value) []*graph.Value {
			out := b.Copy(n, in).Out
			if n.Op.Has(graph.Multiplies) && !backward[n.Out[0]] && out[0].DType == graph.F32 {
				multiplied = append(multiplied, behindCopies(in[0]), behindCopies(in[1]), out[0])
			}
			if p.watched[n] {
				watched = append(watched, out[0])
			}
			return out
		})
		for i, v := range all {
			if p.Backward[i] {
				outputs, r.Outputs = append(outputs, v), append(r.Outputs, i)
			}
		}
		for _, i := range p.Checks {
			r.read = append(r.read, all[i])
		}
		r.read = slices.Concat(r.read, watched, multiplied)
		readings := []*graph.Value{b.Fill(graph.Type{DType: graph.F32, Shape: graph.Shape{1}}, 0)} // so that there is one
		for _, v := range r.read {
			readings = append(readings, largest(b, v))
		}
		return append(outputs, b.Concat(0, readings...))
	})
	return r, err
}

// Damaged fills in the damage of each Forward reading, and reports whether any has some.
// narrow tells the outputs that are stored in FP16.
func (p *Program) Damaged(damage []int, readings []float32, narrow func(output int) bool) bool {
	for k := range damage {
		if damage[k] = damageOf(readings[k], true); damage[k] > 0 {
			damage[k] = damageOf(readings[k], k < len(p.Checks) && narrow(p.Checks[k]))
		}
	}
	return slices.ContainsFunc(damage, func(d int) bool { return d > 0 })
}

// damageOf ranks the reading of an output: 0 if it is sound, then infinite, then NaN.
func damageOf(reading float32, storedInHalf bool) int {
	switch {
	case math.IsNaN(float64(reading)):
		return 2
	case !finite(reading) || storedInHalf && reading >= overflow:
		return 1
	}
	return 0
}

// Blame takes the damage of each of the Program's Forward readings, and the Reference's readings.
// It returns an error if FP16 is the cause of any.
func (r *Reference) Blame(damage []int, readings []float32) error {
	const remedy = "Use BF16, which has the range of float32, or make the values smaller"
	readings = readings[1:]
	for i, d := range damage {
		if d <= damageOf(readings[i], false) {
			continue
		}
		for k := range r.read {
			k = (k + len(damage)) % len(r.read) // the matmuls first, since they come earlier
			if x := readings[k]; finite(x) && x >= overflow {
				return fmt.Errorf("node %q overflows FP16: it reaches %.3g, and FP16 ends at 65504. %s", nameOf(r.read[k]), x, remedy)
			}
		}
		return fmt.Errorf("node %q is not finite, since a value that it is computed from overflows or underflows FP16, whose range is 6e-8 to 65504. %s",
			nameOf(r.read[i]), remedy)
	}
	return nil
}

func nameOf(v *graph.Value) string {
	if names := v.Node.Names; len(names) > 0 {
		return names[len(names)-1]
	}
	return string(v.Node.Op)
}
