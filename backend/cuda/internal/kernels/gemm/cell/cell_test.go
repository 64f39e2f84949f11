package cell

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// spec is a cell whose GEMM adds a bias, and in f16 finds an amax, and whose loop multiplies the tanh of each part by a state, and drops some.
type spec struct {
	dtype               graph.DType
	m, k, parts, units  int
	pitch               int  // of both operands; the rest of a row is NaN
	tf32, late, columns bool // columns makes the program's tensors [units, m]
	tiling              tiling
}

var specs = []spec{
	{dtype: graph.BF16, m: 64, k: 650, parts: 4, units: 650, pitch: 704},
	{dtype: graph.BF16, m: 64, k: 2600, parts: 1, units: 650, pitch: 2600},
	{dtype: graph.F32, m: 64, k: 650, parts: 4, units: 650, pitch: 672},
	{dtype: graph.F32, m: 37, k: 301, parts: 3, units: 45, pitch: 301, late: true, tiling: tiling{32, 19, 2, 2, 2}},
	{dtype: graph.F32, m: 20, k: 50, parts: 2, units: 33, pitch: 52, tf32: true, columns: true},
	{dtype: graph.F16, m: 1, k: 77, parts: 4, units: 9, pitch: 78, tiling: tiling{16, 3, 4, 1, 1}},
	{dtype: graph.BF16, m: 300, k: 5, parts: 1, units: 100, pitch: 5, tiling: tiling{128, 24, 1, 8, 1}},
}

func (s spec) cell() *plan.Cell {
	n := s.parts * s.units
	lines := func(count int) plan.View {
		return plan.View{Buffer: plantest.Buffer(s.dtype, count*s.pitch), Rows: plantest.Modes(count, s.pitch).Coalesce(), Cols: plantest.Modes(s.k, 1)}
	}
	a := lines(s.m)
	if s.columns {
		a = plantest.Dense(s.dtype, s.k, s.m).Transpose()
	}
	e := plantest.Loop(s.m, n, s.dtype)
	sums := e.Matrix(graph.F32)
	e.Store(plan.Each, sums, e.Apply(graph.Add, e.Apply(graph.Mul, e.Accumulator(), e.Const(1/math.Sqrt(float64(s.k)))), e.Load(e.RowVector(s.dtype))))
	if s.dtype == graph.F16 {
		e.Store(plan.AbsMax, plan.View{Buffer: plantest.Buffer(graph.F32, 1)}, e.Stores[0].Value)
	}
	g := plantest.GEMM(plan.Matrix{View: a}, plan.Matrix{View: lines(n).Transpose()}, &e.Loop)
	g.TF32 = s.tf32

	l := plantest.Loop(s.m, s.units, s.dtype)
	x := l.Load(l.Matrix(s.dtype))
	for part := range s.parts {
		gate := plan.View{Buffer: sums.Buffer, Offset: sums.Offset + part*s.units, Rows: sums.Rows, Cols: plantest.Modes(s.units, 1)}
		x = l.Apply(graph.Mul, x, l.Apply(graph.Tanh, l.Load(gate)))
	}
	loop := l.Store(plan.Each, l.Matrix(graph.F32), l.Dropout(x))
	if s.columns {
		loop = loop.Transpose()
	}
	return &plan.Cell{GEMM: g, Loops: []*plan.Loop{loop}, Follows: !s.late}
}

func (s spec) recipe(t *testing.T, c *plan.Cell, gpu arch.Arch) kernel.Recipe {
	t.Helper()
	p, err := analyze(c, gpu)
	if err != nil {
		t.Fatalf("%+v: %v", s, err)
	}
	if s.tiling == (tiling{}) {
		s.tiling, _ = p.bestTiling()
	}
	return kerneltest.MustRecipe(gpu, func(seq *codegen.Sequence) { p.add(seq, s.tiling) })
}

func TestKernelsCompileWithoutSpills(t *testing.T) {
	var recipes []kernel.Recipe
	for _, s := range specs {
		recipes = append(recipes, s.recipe(t, s.cell(), kerneltest.H100))
	}
	kerneltest.Compile(t, kerneltest.H100, recipes...)
}

// check runs s, after change has seen the inputs, and compares each part's stores with their meaning.
func (s spec) check(t *testing.T, change func(c *plan.Cell, in plantest.Memory)) {
	rig, c := kerneltest.OpenHopper(t), s.cell()
	in := plantest.Random(c, 1)
	for _, v := range []plan.View{c.GEMM.A.View, c.GEMM.B.Transpose()} {
		for i, x := 0, in.Tensor(v.Buffer); i < v.Buffer.Len && v.Cols.Inner().Stride == 1; i++ {
			if i%s.pitch >= s.k {
				x.Set(i, math.NaN())
			}
		}
	}
	change(c, in)
	reads, writes := c.Buffers()
	for _, b := range reads {
		if !slices.Contains(writes, b) {
			rig.Upload(b, in[b])
		}
	}
	rig.Run(s.recipe(t, c, rig.GPU))
	tolerance := map[bool]float64{false: 2e-6, true: 2e-3}[s.tf32]
	for _, part := range c.Parts() {
		want, err := plantest.Eval(part, in, rig.State, plantest.All)
		if err != nil {
			t.Fatal(err)
		}
		for b, elements := range want {
			got := rig.Read(b)
			for _, x := range elements {
				in.Tensor(b).Set(x.Index, x.Value)
				if y := got.At(x.Index); y != x.Value && !(math.Abs(y-x.Value) <= tolerance*max(1, math.Abs(x.Value))) {
					t.Fatalf("%v: element %d is %v, want %v", part, x.Index, y, x.Value)
				}
			}
		}
	}
}

func TestCellsMatchFloat64(t *testing.T) {
	for i, s := range specs {
		t.Run(fmt.Sprint(i), func(t *testing.T) { s.check(t, func(*plan.Cell, plantest.Memory) {}) })
	}
}

func TestFloat32KeepsItsRange(t *testing.T) {
	s := specs[3]
	s.check(t, func(c *plan.Cell, in plantest.Memory) {
		a := in.Tensor(c.GEMM.A.Buffer)
		a.Set(c.GEMM.A.At(1, 7), 1e37)
		a.Set(c.GEMM.A.At(35, 300), math.Inf(-1))
	})
}

func TestRefusals(t *testing.T) {
	for want, change := range map[string]func(c *plan.Cell){
		"on tensor cores":       func(c *plan.Cell) { c.GEMM.Exact = true },
		"contiguous along K":    func(c *plan.Cell) { c.GEMM.B.View = plantest.Dense(graph.BF16, c.GEMM.K, c.GEMM.N) },
		"at another unit":       func(c *plan.Cell) { c.Loops[0].Instrs[1].View.Offset++ },
		"overwrites an operand": func(c *plan.Cell) { c.Loops[0].Stores[0].View = c.GEMM.A.View },
		"so large a product": func(c *plan.Cell) {
			*c = *spec{dtype: graph.BF16, m: 256, k: 1024, parts: 4, units: 1024, pitch: 1024}.cell()
		},
		"are pointwise": func(c *plan.Cell) { c.Loops[0].Stores[0].Kind = plan.ColumnSum },
		"shared memory": func(c *plan.Cell) {
			*c = *spec{dtype: graph.F32, m: 64, k: 4096, parts: 4, units: 4096, pitch: 4096}.cell()
		},
	} {
		c := specs[0].cell()
		change(c)
		if _, err := Candidates(c, kerneltest.H100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
