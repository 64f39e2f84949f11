package classifier

import (
	"fmt"
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

type cases = looptest.Cases[plan.Work]

func recipeOf(w plan.Work, gpu arch.Arch) (kernel.Recipe, error) {
	if c, ok := w.(*plan.CrossEntropy); ok {
		offered, err := CrossEntropyCandidates(c, gpu)
		if err != nil {
			return kernel.Recipe{}, err
		}
		return offered[0].Recipe("loss")
	}
	return kerneltest.Recipe(gpu, func(s *codegen.Sequence) {
		switch w := w.(type) {
		case *plan.CheckLabels:
			CheckLabels(s, w)
		case *plan.TopK:
			TopK(s, w)
		}
	})
}

func matrix(d graph.DType, rows, cols, stride int) plan.View {
	return plantest.View(d, 0, plantest.Modes(rows, stride), plantest.Modes(cols, 1))
}

// loss writes its gradient over its logits, unless changed.
func loss(d graph.DType, rows, cols, stride int, change func(*plan.CrossEntropy)) *plan.CrossEntropy {
	wide := graph.F32
	if d == graph.F64 {
		wide = d
	}
	c := &plan.CrossEntropy{
		Rows: rows, Cols: cols, Logits: matrix(d, rows, cols, stride),
		Labels: plantest.Dense(graph.I64, rows, 1), Losses: plantest.Dense(wide, rows, 1), Upstream: plantest.Dense(wide, rows, 1),
	}
	if c.Gradient = c.Logits; change != nil {
		change(c)
	}
	return c
}

func forwardOnly(c *plan.CrossEntropy) { c.Upstream, c.Gradient = plan.View{}, plan.View{} }

func top(d graph.DType, rows, cols, stride, k int) *plan.TopK {
	t := &plan.TopK{Rows: rows, Cols: cols, K: k, In: matrix(d, rows, cols, stride), Columns: plantest.Dense(graph.I64, rows, k)}
	if k > 1 {
		t.Values = plantest.Dense(d, rows, k)
	}
	return t
}

var (
	losses = cases{Recipe: recipeOf, Steps: map[string]plan.Work{
		"padded":               loss(graph.BF16, 9, 20011, 20016, nil),
		"beyond shared memory": loss(graph.F32, 9, 70003, 70004, func(c *plan.CrossEntropy) { c.Smoothing = 0.1 }),
		"unaligned, beside":    loss(graph.F16, 9, 4099, 4099, func(c *plan.CrossEntropy) { c.Gradient = matrix(graph.F32, 9, 4099, 4100) }),
		"f64, no losses":       loss(graph.F64, 9, 5000, 5000, func(c *plan.CrossEntropy) { c.Losses, c.Smoothing = plan.View{}, 1 }),
		"no gradient":          loss(graph.BF16, 9, 8192, 8192, forwardOnly),
	}}
	selections = cases{Recipe: recipeOf, Steps: map[string]plan.Work{
		"first of many":   top(graph.F32, 7, 20011, 20012, 1),
		"some of many":    top(graph.BF16, 7, 20011, 20016, 50),
		"three levels":    top(graph.F32, 7, 20000, 20000, 1000),
		"all of many":     top(graph.F64, 7, 5001, 5001, 5001),
		"few of few":      top(graph.F16, 70, 7, 7, 2),
		"first of few 64": top(graph.F64, 70, 100, 100, 1),
	}}
	labels = &plan.CheckLabels{Size: 10, In: plantest.Buffer(graph.I64, 700), Out: plantest.Buffer(graph.I64, 700)}
)

func TestCompiles(t *testing.T) {
	c := cases{Recipe: recipeOf, Steps: map[string]plan.Work{
		"loss": losses.Steps["padded"], "top": selections.Steps["some of many"], "sort": selections.Steps["all of many"], "labels": labels,
	}}
	kerneltest.Compile(t, kerneltest.A100, c.Recipes(t, kerneltest.A100)...)
}

// awkward fills the first rows of a matrix with what is hard to order or to exponentiate, and stretches the others.
func awkward(m plantest.Memory, v plan.View) {
	data, cols := m.Tensor(v.Buffer), v.Cols.Len()
	rows := []func(col int, x float64) float64{
		func(int, float64) float64 { return math.Inf(-1) },
		func(col int, x float64) float64 {
			return map[bool]float64{true: x, false: math.Inf(-1)}[col < 10 || col == cols-1]
		},
		func(col int, x float64) float64 {
			return map[bool]float64{true: math.Copysign(math.NaN(), x), false: x}[col%(cols/2) == 2]
		},
		func(col int, _ float64) float64 { return float64(col) / 64 },
		func(_ int, x float64) float64 { return math.Copysign(0, x) },
	}
	for row := range v.Rows.Len() {
		for col := range cols {
			x := 8 * data.At(v.At(row, col))
			if row < len(rows) {
				x = rows[row](col, x)
			}
			data.Set(v.At(row, col), x)
		}
	}
}

func check(t *testing.T, c cases, fill func(plantest.Memory, plan.Work)) {
	rig := kerneltest.Open(t)
	rig.Precompile(c.Recipes(t, rig.GPU)...)
	for name, w := range c.Steps {
		t.Run(name, func(t *testing.T) {
			recipe, _ := recipeOf(w, rig.GPU)
			in := plantest.Random(w, 1)
			fill(in, w)
			looptest.Check(t, kerneltest.Open(t), w, recipe, in, plantest.All)
		})
	}
}

func TestCrossEntropy(t *testing.T) {
	check(t, losses, func(m plantest.Memory, w plan.Work) {
		c := w.(*plan.CrossEntropy)
		copy(mem.As[int64](m[c.Labels.Buffer]), []int64{3, 9, 0, int64(c.Cols) / 2, 7, int64(c.Cols) - 1, -1, 0, 2049})
		awkward(m, c.Logits)
		m.Tensor(c.Logits.Buffer).Set(c.Logits.At(6, 5), math.NaN()) // in a row that does not count
	})
}

func TestTopK(t *testing.T) {
	check(t, selections, func(m plantest.Memory, w plan.Work) { awkward(m, w.(*plan.TopK).In) })
}

func TestTheFirstBadLabelIsReported(t *testing.T) {
	rig := kerneltest.Open(t)
	for _, strict := range []bool{false, true} {
		c := *labels
		c.Strict = strict
		recipe, _ := recipeOf(&c, rig.GPU)
		rig.Fill(c.In, func(row int) float64 { return float64(row/300*row - row/100%3*row/100) })
		rig.Run(recipe)
		if label, faulted := rig.Fault(); !faulted || label != map[bool]int64{false: 300, true: -1}[strict] {
			t.Errorf("strict %t: got the label %d, and the fault %t", strict, label, faulted)
		}
	}
}

func BenchmarkCrossEntropy(b *testing.B) {
	for _, c := range []*plan.CrossEntropy{loss(graph.BF16, 4096, 50257, 50304, nil), loss(graph.F32, 1024, 50257, 50304, nil), loss(graph.BF16, 1024, 128256, 128256, nil)} {
		b.Run(fmt.Sprint(c.Logits.Buffer.DType, c.Cols), func(b *testing.B) {
			rig := kerneltest.Open(b)
			rig.Fill(c.Labels.Buffer, func(row int) float64 { return float64(row) })
			rig.Random(c.Upstream.Buffer, 1, 1)
			rig.Do(func() error { return rig.Card.Stream.Fill(rig.Address(c.Logits.Buffer), 0x3c, c.Logits.Buffer.Bytes()) })
			took := rig.Time(kerneltest.MustRecipe(rig.GPU, func(s *codegen.Sequence) { crossEntropy(s, c) }))
			b.ReportMetric(float64(took), "ns/op")
			b.ReportMetric(2*float64(c.Logits.Buffer.Bytes())/float64(took), "GB/s")
		})
	}
}

func BenchmarkTopK(b *testing.B) {
	c := cases{Recipe: recipeOf, Steps: map[string]plan.Work{}}
	for _, rows := range []int{1, 32} {
		for _, k := range []int{1, 50} {
			c.Steps[fmt.Sprintf("%d of %dx128256", k, rows)] = top(graph.F32, rows, 128256, 128256, k)
		}
	}
	c.Benchmark(b, "GB/s", func(w plan.Work, seconds float64) float64 {
		return float64(w.(*plan.TopK).In.Buffer.Bytes()) / seconds / 1e9
	})
}
