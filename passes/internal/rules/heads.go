package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// heads holds an attention's operands as [batch, head, position, column].
type heads struct{ q, k, v *graph.Value }

// arrangeHeads splits the leading axes, which the user may have merged, into
// batch and heads so that the kernel can read the operands in place. Where
// neighbouring heads repeat one key and value, it keeps a single copy.
func arrangeHeads(b *graph.Builder, weights graph.Shape, q, k, v *graph.Value, mask operand) heads {
	matrices := weights[:len(weights)-2].Len()
	group := gcd(repeats(k), repeats(v))
	all := []plan.Dims{matrixDigits(q, view.All), matrixDigits(k, view.All), matrixDigits(v, view.All)}
	for _, term := range mask.terms {
		all = append(all, matrixDigits(term.value, view.All))
	}

	candidates := []int{matrices}
	if len(weights) > 3 {
		candidates = []int{weights[len(weights)-3], matrices}
	}
	for _, digits := range all {
		for i := range digits {
			candidates = append(candidates, digits[i:].Len())
		}
	}
	// cost counts the operands that would have to be copied.
	cost := func(count int) (copies int) {
		for i, digits := range all {
			batch, head, ok := digits.Split(count)
			if ok && (i == 1 || i == 2) {
				head, _, ok = head.Split(gcd(group, count))
			}
			if !ok || len(batch) > 1 || len(head) > 1 {
				copies++
			}
		}
		return copies
	}
	count := slices.MinFunc(candidates, func(x, y int) int { return cost(x) - cost(y) })
	group = gcd(group, count)

	kv := func(x *graph.Value) *graph.Value {
		shape := graph.Shape{matrices / count, count / group, x.Dim(-2), x.Dim(-1)}
		if group == 1 {
			return b.Reshape(x, shape...)
		}
		base, l := view.Of(x, view.Repetitions)
		axes, _ := l.Axes(graph.Shape{matrices / group, group, x.Dim(-2) * x.Dim(-1)})
		return view.Join(0, axes[0], axes[2]).Build(b, base, shape)
	}
	return heads{b.Reshape(q, matrices/count, count, q.Dim(-2), q.Dim(-1)), kv(k), kv(v)}
}

// matrixDigits says how the matrices of v lie in the tensor that it views; nil if strides cannot.
func matrixDigits(v *graph.Value, through []graph.Op) plan.Dims {
	_, l := view.Of(v, through)
	digits, _, _ := l.Dims.Split(v.Dim(-2) * v.Dim(-1))
	return digits
}

// repeats is the number of times in a row that v holds each of its matrices.
func repeats(v *graph.Value) int {
	if digits := matrixDigits(v, view.Repetitions); len(digits) > 0 && digits[len(digits)-1].Stride == 0 {
		return digits[len(digits)-1].Size
	}
	return 1
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
