package gvalue

import (
	"testing"

	"gorgonia.org/tensor"
)

func TestASpedUpSumAddsAsAnyTensor(t *testing.T) {
	const side = 256
	counting := func() *tensor.Dense {
		return tensor.New(tensor.WithShape(side, side), tensor.WithBacking(tensor.Range(tensor.Float32, 0, side*side)))
	}
	transposed := counting()
	if err := transposed.T(); err != nil {
		t.Fatal(err)
	}
	for _, term := range []*tensor.Dense{counting(), transposed} {
		for _, opts := range [][]tensor.FuncOpt{nil, {tensor.UseUnsafe()}, {tensor.UseSafe()}} {
			plain, fast := counting(), counting()
			SpeedUpAdds(fast)
			want, _ := tensor.Add(plain, term, opts...)
			got, err := tensor.Add(fast, term, opts...)
			if _, sped := fast.Engine().(addingEngine); err != nil || !sped || !got.Eq(want) || !fast.Eq(plain) {
				t.Errorf("with %d options: the sums differ, or %v", len(opts), err)
			}
		}
	}
}
