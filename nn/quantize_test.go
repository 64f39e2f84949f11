package nn_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

func shaped(shape ...int) *G.Node {
	return G.NewTensor(G.NewGraph(), G.Float32, len(shape), G.WithShape(shape...), G.WithName("x"))
}

func shapeOf(n *G.Node, err error) string {
	if err != nil {
		return "error"
	}
	return fmt.Sprint([]int(n.Shape()))
}

func TestColwiseDataIsTransposedAtTheFlattenAxis(t *testing.T) {
	for axis, want := range map[int]string{-1: "[64 4 32] 1", 2: "[64 4 32] 1", -2: "[32 64 4] 2", 1: "[32 64 4] 2"} {
		rows, columns, err := nn.Quantize(shaped(4, 32, 64), axis, nn.QuantizeOptions{Direction: nn.Both})
		optest.Must(t, err)
		if got := fmt.Sprint(shapeOf(columns.Data, nil), " ", columns.FlattenAxis); got != want {
			t.Errorf("axis %d: the colwise shape and axis are %s, want %s", axis, got, want)
		}
		if got := shapeOf(rows.Data, nil) + shapeOf(nn.Dequantize(columns)) + shapeOf(rows.ScaleInv, nil); got != "[4 32 64][4 32 64][1]" || rows.ScaleInv != columns.ScaleInv {
			t.Errorf("axis %d: the rowwise data, the dequantized columns and the one ScaleInv have the shapes %s", axis, got)
		}
	}
}

func TestBlockScaleShapes(t *testing.T) {
	for _, c := range []struct {
		shape            []int
		axis             int
		rowwise, colwise string // each unpadded, then padded
	}{
		{[]int{64, 96}, -1, "[64 3] [128 4]", "[2 96] [4 128]"},
		{[]int{256, 128}, -1, "[256 4] [256 4]", "[8 128] [8 128]"},
		{[]int{2, 32, 64}, -1, "[2 32 2] [4 32 4]", "[2 1 64] [4 1 128]"},
		{[]int{3, 96, 64}, -1, "[3 96 2] [4 96 4]", "[3 3 64] [4 3 128]"},
		{[]int{64, 2, 32}, -2, "[64 2 1] [128 4 1]", "[2 2 32] [4 4 32]"},
		{[]int{32, 2, 128}, -2, "[32 2 4] [128 2 4]", "[1 2 128] [4 2 128]"},
		{[]int{32, 2, 64}, -1, "[32 2 2] [64 2 4]", "error"},
		{[]int{64, 48}, -1, "error", "[2 48] [4 128]"},
		{[]int{4, 64, 2, 96}, 2, "[4 64 2 3] error", "[4 2 2 96] error"},
	} {
		for direction, want := range map[nn.Direction]string{nn.Rowwise: c.rowwise, nn.Colwise: c.colwise} {
			x := shaped(c.shape...)
			q, columns, err := nn.Quantize(x, c.axis, nn.QuantizeOptions{Scaling: nn.BlockScaling{}, Direction: direction})
			if direction == nn.Colwise {
				q = columns
			}
			got := "error"
			if err == nil && shapeOf(q.Data, nil) == shapeOf(x, nil) {
				got = shapeOf(q.ScaleInv, nil) + " " + shapeOf(q.PaddedScaleInv())
			}
			if got != want {
				t.Errorf("%v at %d, direction %d: got %s (%v), want %s", c.shape, c.axis, direction, got, err, want)
			}
		}
	}
}

func TestQuantizationErrors(t *testing.T) {
	quantize := func(x *G.Node, axis int, o nn.QuantizeOptions) error {
		before := len(x.Graph().AllNodes())
		_, _, err := nn.Quantize(x, axis, o)
		if added := len(x.Graph().AllNodes()) - before; added != 0 {
			t.Errorf("the error %q left %d nodes in the graph", err, added)
		}
		return err
	}
	scaled := func(s nn.Scaling) error { return quantize(shaped(2, 2), -1, nn.QuantizeOptions{Scaling: s}) }
	failure := func(_ *G.Node, err error) error { return err }
	delayed := func(o nn.DelayedOptions) error {
		_, err := nn.NewDelayedScaling(o)
		return err
	}
	x, blocks := shaped(4, 64, 2, 96), nn.QuantizeOptions{Scaling: nn.BlockScaling{}, Direction: nn.Both}
	rows, columns, err := nn.Quantize(x, 2, blocks)
	optest.Must(t, err)
	used, err := nn.NewDelayedScaling(nn.DelayedOptions{})
	optest.Must(t, err)
	perTensor, _, err := nn.Quantize(x, 1, nn.QuantizeOptions{Scaling: used})
	optest.Must(t, err)

	_, _, nilInput := nn.Quantize(nil, -1, blocks)

	for want, err := range map[string]error{
		"flatten axis 0 does not split the shape [4,32,64]":  quantize(shaped(4, 32, 64), 0, nn.QuantizeOptions{}),
		"flatten axis 3 does not split the shape [4,32,64]":  quantize(shaped(4, 32, 64), 3, nn.QuantizeOptions{}),
		"flatten axis -3 does not split the shape [4,32,64]": quantize(shaped(4, 32, 64), -3, nn.QuantizeOptions{}),
		"flatten axis -1 does not split the shape [64]":      quantize(shaped(64), -1, nn.QuantizeOptions{}),
		"axis 1 of [64,48], whose size 48 is not a multiple": quantize(shaped(64, 48), -1, blocks),
		"colwise MXFP8 blocks run along axis 1 of [32,2,64]": quantize(shaped(32, 2, 64), -1, blocks),
		"x is nil":                         nilInput,
		"use float32 or float64":           quantize(G.NewMatrix(G.NewGraph(), G.Int, G.WithShape(2, 2)), -1, blocks),
		"the format is E8M0":               quantize(x, -1, nn.QuantizeOptions{Format: nn.E8M0}),
		"the direction is 3":               quantize(x, -1, nn.QuantizeOptions{Direction: 3}),
		"already serves a tensor":          quantize(x, -1, nn.QuantizeOptions{Scaling: used}),
		"one element of that dtype":        quantize(x, -1, nn.QuantizeOptions{Scaling: nn.FixedScaling{Scale: x}}),
		"the floor of amax is NaN":         scaled(nn.CurrentScaling{Floor: math.NaN()}),
		"Scale of a FixedScaling is nil":   scaled(nn.FixedScaling{}),
		"with NewDelayedScaling":           scaled(&nn.DelayedScaling{}),
		"the scaling is a nil":             scaled((*nn.BlockScaling)(nil)),
		"the history is -1 long":           delayed(nn.DelayedOptions{History: -1}),
		"the margin is 65":                 delayed(nn.DelayedOptions{Margin: 65}),
		"its Data is nil":                  failure(nn.Dequantize(nil)),
		"needs a ScaleInv":                 failure(nn.Dequantize(&nn.Quantized{Data: x, Blocks: true})),
		"flatten axis 0 does not":          failure(nn.Dequantize(&nn.Quantized{Data: x, Colwise: true})),
		"takes a scale of type f32[1]":     failure(nn.Dequantize(&nn.Quantized{Data: x, ScaleInv: rows.ScaleInv})),
		"scale of type f32[4,64,2,3], got": failure(nn.Dequantize(&nn.Quantized{Data: x, ScaleInv: columns.ScaleInv, Blocks: true})),
		"only MXFP8 scales are padded":     failure(perTensor.PaddedScaleInv()),

		"8 elements, which is not a multiple of 3":    failure(rows.PaddedScaleInv()),
		"256 elements, which is not a multiple of 96": failure(columns.PaddedScaleInv()),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want one that mentions %q", err, want)
		}
	}
}
