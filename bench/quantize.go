package main

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/nn"
)

type recipe uint8

const (
	current recipe = iota
	delayed
	blocks
)

// quantizer turns a bfloat16 matrix into E4M3.
type quantizer struct {
	recipe    recipe
	direction nn.Direction
}

func quantizing(r recipe, d nn.Direction) *family {
	q := quantizer{r, d}
	return &family{name: "quantize", build: q.build, check: q.check, bytes: q.bytes}
}

// forms says of each result whether it is colwise.
func (q quantizer) forms() []bool {
	return [...][]bool{nn.Rowwise: {false}, nn.Colwise: {true}, nn.Both: {false, true}}[q.direction]
}

// bytes counts one read of the matrix, and for current scaling another to find its maximum.
func (q quantizer) bytes(s size) int {
	n := s["rows"] * s["cols"]
	read, form := 2*n, n
	if q.recipe == current {
		read *= 2
	}
	if q.recipe == blocks {
		form += n / plan.Block
	}
	return read + form*len(q.forms())
}

// build leaves the codes and the descales of each form in n.others.
func (q quantizer) build(n *net, s size) node {
	history, err := nn.NewDelayedScaling(nn.DelayedOptions{})
	if err != nil {
		panic(err)
	}
	scaling := [...]nn.Scaling{current: nn.CurrentScaling{}, delayed: history, blocks: nn.BlockScaling{}}[q.recipe]
	for _, form := range mustQuantize(n.input("x", s["rows"], s["cols"]), nn.QuantizeOptions{Scaling: scaling, Direction: q.direction}) {
		n.others = append(n.others, form.Data, form.ScaleInv)
	}
	n.inputs = append(n.inputs, history.Nodes(n.graph)...)
	return n.others[0]
}

// largest is the greatest magnitude among count elements of x, stride apart.
func largest(x []float32, count, stride int) (amax float32) {
	for i := range count {
		amax = max(amax, x[i*stride], -x[i*stride])
	}
	return amax
}

// check requires the very codes that the host computes, and returns their error as values.
func (q quantizer) check(t *trial, s size) (float64, error) {
	got, err := t.tensors(t.others...)
	if err != nil {
		return 0, err
	}
	x, rows, cols := t.values("x"), s["rows"], s["cols"]
	scale := float32(1) // as delayed scaling starts
	if q.recipe == current {
		scale = mem.MaxE4M3 / largest(x, len(x), 1)
	}
	var y comparison
	for form, colwise := range q.forms() {
		codes, descales := got[2*form], got[2*form+1]
		for _, row := range sample(rows) {
			for col := range cols {
				i := row*cols + col
				at, block := i, 0
				switch {
				case q.recipe == blocks && colwise:
					block, scale = row/plan.Block*cols+col, blockScale(x[i-row%plan.Block*cols:], cols)
				case q.recipe == blocks:
					block, scale = i/plan.Block, blockScale(x[i-col%plan.Block:], 1)
				case colwise:
					at = col*rows + row
				}
				if err := sameCode(codes, at, roundE4M3(x[i]*scale)); err != nil {
					return 0, err
				}
				y.add(codes.At(at)*descales.At(block), float64(x[i]))
			}
		}
	}
	return y.relative(), nil
}

func blockScale(x []float32, stride int) float32 {
	return 1 / mem.FromE8M0(mem.ToE8M0(largest(x, plan.Block, stride)/mem.MaxE4M3))
}

func sameCode(codes graph.Tensor, at int, want float32) error {
	if got := codes.At(at); math.Float32bits(float32(got)) != math.Float32bits(want) {
		return fmt.Errorf("wrong result: code %d is %v, not %v", at, got, want)
	}
	return nil
}
