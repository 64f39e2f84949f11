package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
	"pgregory.net/rapid"
)

// The interpreter judges every other test, and shares the importer with the
// machines. Here Gorgonia judges both: its values, and its own backward nodes.
func TestDifferentialImporter(t *testing.T) {
	eachProgram(t, stockKinds, func(t *rapid.T, p spelling) {
		p.stock = true
		s, _ := p.build(t, tensor.Float64)
		stock := stepper{t, map[*G.Node]G.Value{}}
		var want []list
		for _, n := range s.read {
			want = append(want, floats(t, stock.value(n)))
		}
		if p.grad {
			var all list
			for _, w := range s.weights {
				all = append(all, floats(t, stock.value(w.Deriv()))...)
			}
			want = append(want, all)
		}
		for i, got := range p.interpret(t, nil) {
			wantClose(t, fmt.Sprint("result ", i), got, want[i], 1e-11)
		}
	})
}

// stepper runs Gorgonia's ops as the TapeMachine does, but on copies: that
// machine overwrites values that a Reshape still shares.
type stepper struct {
	t      *rapid.T
	values map[*G.Node]G.Value
}

// value skips the trial if it meets one of the faults in docs/internals/differences.md.
func (s stepper) value(n *G.Node) G.Value {
	children := n.Graph().From(n.ID())
	if children.Len() == 0 {
		return n.Value()
	}
	if v, ok := s.values[n]; ok {
		return v
	}
	var operands []G.Value
	for children.Next() {
		v, err := G.CloneValue(s.value(children.Node().(*G.Node)))
		check(s.t, err)
		operands = append(operands, v)
	}
	name := n.Op().String()
	if operands[0].Shape().Dims() == 4 && strings.HasPrefix(name, "Σ") && strings.Contains(name, "2") && n.Dims() > 0 {
		s.t.Skip("Gorgonia sums along axis 2 of four wrongly")
	}
	v, err := n.Op().Do(operands...)
	if err != nil {
		s.t.Fatalf("Gorgonia fails at %v: %v", name, err)
	}
	if strings.HasPrefix(name, "Softmax") && slices.ContainsFunc(floats(s.t, v), math.IsNaN) {
		s.t.Skip("Gorgonia's softmax shifts by a wrong maximum")
	}
	s.values[n] = v
	return v
}
