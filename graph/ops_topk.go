package graph

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// TopK gives the Count first elements of each row of a matrix in the order of Descending, and their I64 columns.
// Of equal elements the one in the lower column comes first.
const TopK Op = "top_k"

// Descending orders numbers from the largest down. NaN comes before all others, and the two zeros are equal.
func Descending(x, y float64) int {
	if math.IsNaN(x) || math.IsNaN(y) {
		return cmp.Compare(x, y) // which takes NaN for the least
	}
	return cmp.Compare(y, x)
}

func evalTopK(_ *evaluator, n *Node, in [][]float64) ([][]float64, error) {
	var values, columns []float64
	for row := range slices.Chunk(in[0], n.In[0].Dim(1)) {
		order := lists.Iota(len(row))
		slices.SortStableFunc(order, func(i, j int) int { return Descending(row[i], row[j]) })
		for _, column := range order[:n.Count] {
			values, columns = append(values, row[column]), append(columns, intWord(int64(column)))
		}
	}
	return [][]float64{values, columns}, nil
}

func gradTopK(b *Builder, n *Node, dy *Value) *Value {
	x, columns := n.In[0], n.Out[1]
	positions := b.Op(Add, b.Scalar(Mul, b.Iota(columns.Type, 0), float64(x.Dim(1))), columns)
	flat := Attrs{Type: Type{x.DType, Shape{x.Len()}}, Axes: []int{0}}
	return b.Reshape(b.With(Scatter, flat, b.Reshape(dy, dy.Len()), b.Reshape(positions, dy.Len())), x.Shape...)
}

func init() {
	defs[TopK] = &def{
		class: Other, arity: 1, attrs: "count",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			x := in[0]
			if x.Rank() != 2 || !x.DType.IsFloat() || x.Dim(1) > math.MaxInt32 {
				return nil, fmt.Errorf("want a floating-point matrix of fewer than 2³¹ columns, got %v", x)
			}
			if a.Count < 1 || a.Count > x.Dim(1) {
				return nil, fmt.Errorf("cannot take the %d largest of %d elements", a.Count, x.Dim(1))
			}
			shape := x.Shape.With(1, a.Count)
			return []Type{{x.DType, shape}, {I64, shape}}, nil
		},
		eval: evalTopK,
		grad: unary(gradTopK),
		shard: func(n *Node) *mesh.Rule {
			return &mesh.Rule{In: []factors{byAxis(n.In[0], 1)}, Out: []factors{byAxis(n.Out[0], 1), byAxis(n.Out[1], 1)}}
		},
	}
}
