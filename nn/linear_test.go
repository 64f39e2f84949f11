package nn_test

import (
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

func TestLinearAndEmbeddingRefuseBadOperands(t *testing.T) {
	k := optest.NewKit(G.Float32)
	x, w, ids := k.Data(2, 3, 4), k.Data(5, 4), k.Ints([]float64{1, 2}, 2)
	wantErrors(t, map[string]error{
		"a row of 4":       second(nn.Linear(x, k.Data(4, 5), nil)),
		"must be a matrix": second(nn.Linear(x, k.Data(4), nil)),
		"needs 5 elements": second(nn.Linear(x, w, k.Data(4))),
		"no axis -1":       second(nn.Linear(k.Data(), w, nil)),
		"operand 1 is nil": second(nn.Linear(x, nil, nil)),
		"integer ids":      second(nn.Embedding(w, w)),
		"point matrix":     second(nn.Embedding(x, ids)),
		"floating-point":   second(nn.StopGradient(ids)),
	})
}
