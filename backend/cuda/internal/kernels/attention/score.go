package attention

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// scoreBody prepares the formulas of a's score function. They may approximate
// as for a stored f16 where the operands have 16 bits. What serves a stored bf16
// is too coarse: an exponential turns a score's absolute error into a relative one.
func scoreBody(a *plan.Attention) (*codegen.Body, error) {
	like := plan.View{Buffer: &plan.Buffer{DType: a.Compute}}
	if a.Q.Buffer.DType.Size() == 2 {
		like.Buffer.DType = graph.F16
	}
	loop := a.Score.Loop
	loop.Stores = []plan.Store{{Value: a.Score.Value, View: like}, {Value: a.Score.Slope, View: like}}
	return codegen.New(&loop)
}

func checkScore(a *plan.Attention) error {
	f := a.Score
	if f == nil {
		return nil
	}
	if f.Compute != a.Compute || min(f.Value, f.Slope) < 0 || max(f.Value, f.Slope) >= len(f.Instrs) {
		return fmt.Errorf("the score function must give r%d and r%d in %v", f.Value, f.Slope, a.Compute)
	}
	for i, in := range f.Instrs {
		if in.Reduces() || in.Kind == plan.Accumulator2 || in.Swap != 0 {
			return fmt.Errorf("the score function must be elementwise, but r%d = %v", i, in)
		}
	}
	_, err := scoreBody(a)
	return err
}

// loadsByKey counts the loads of f that differ from key to key.
func loadsByKey(f *plan.Score) int {
	n := 0
	for _, in := range f.Instrs {
		if in.Kind == plan.Load && !in.View.Cols.Fixed() {
			n++
		}
	}
	return n
}

const scoreStruct = `  struct Score {
    using Index = %s;
    struct Result { Real value, slope; };
%s    // A key may lie outside the tensor, where its score is then hidden.
    FG_INLINE Result operator()(Real scaled, i64 row_number, int key) const {
      [[maybe_unused]] const Index row = row_number, col = key, inside = min(u32(key), u32(kKeys - 1));
%s      return {r%d, r%d};
    }
  };
`

// scoreSource declares Problem::Score.
func scoreSource(a *plan.Attention) string {
	if a.Score == nil {
		return "  struct Score {};\n"
	}
	body, _ := scoreBody(a) // Check has seen any error
	wide := codegen.Wide(plan.Dense(nil, a.Score.Rows, 1))
	for _, in := range a.Score.Instrs {
		wide = wide || codegen.Wide(in.View)
	}
	var fields, values strings.Builder
	for _, p := range captures(a) {
		fmt.Fprintf(&fields, "    %s %s;\n", p.Type, p.Name)
	}
	for i, in := range a.Score.Instrs {
		fmt.Fprintf(&values, "      [[maybe_unused]] const Real r%d = %s;\n", i, scoreValue(body, i, in, wide))
	}
	return fmt.Sprintf(scoreStruct, codegen.IndexType(wide), &fields, &values, a.Score.Value, a.Score.Slope)
}

func scoreValue(body *codegen.Body, i int, in plan.Instr, wide bool) string {
	at := func(col string) string {
		return fmt.Sprintf("Index(Index(%d) + %s + %s)", in.View.Offset, codegen.Offset(in.View.Rows, "row"), codegen.Offset(in.View.Cols, col))
	}
	switch in.Kind {
	case plan.Accumulator:
		return "scaled"
	case plan.Load:
		return fmt.Sprintf("cast<Real>(loaded%d[%s])", i, at("inside"))
	case plan.Index:
		if wide {
			return "Real(i64(" + at("col") + "))"
		}
		return "Real(i32(" + at("col") + "))"
	case plan.Keep:
		return fmt.Sprintf("Real(keeps_element(draws, %du, %s, %du))", in.Ordinal, at("col"), in.Threshold)
	case plan.Uniform:
		return fmt.Sprintf("Real(uniform_element(draws, %du, %s))", in.Ordinal, at("col"))
	default:
		return body.Formula(i)
	}
}
