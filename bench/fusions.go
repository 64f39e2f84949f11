package main

import (
	"math"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/internal/base/philox"
)

var residual = family{
	name: "residual", build: buildResidual, check: checkResidual,
	work: func(s size) (float64, float64) { return float64(3 * s["rows"] * s["cols"]), 5.0 / 3 },
	elements: func(s size, trains bool) int {
		if trains {
			return 5 * s["rows"] * s["cols"]
		}
		return 3 * s["rows"] * s["cols"]
	},
}

var gated = family{
	name: "gated", build: buildGated, check: checkGated,
	work:     func(s size) (float64, float64) { return float64(4 * s["m"] * s["k"] * s["n"]), 3 },
	elements: func(s size, _ bool) int { return s["m"]*(s["k"]+s["n"]) + 2*s["k"]*s["n"] },
}

// buildResidual asks for no gradient of r: that is dy itself.
func buildResidual(n *net, s size) node {
	x, bias := n.learn(n.input("x", s["rows"], s["cols"])), n.learn(n.input("bias", 1, s["cols"]))
	biased := G.Must(G.BroadcastAdd(x, bias, nil, []byte{0}))
	return G.Must(G.Add(n.input("r", s["rows"], s["cols"]), G.Must(G.Dropout(biased, dropout))))
}

func checkResidual(t *trial, s size) (float64, error) {
	rows, cols := s["rows"], s["cols"]
	factor := func(i int) float64 {
		if (philox.State{Seed: seed}).Keep(0, uint64(i), philox.Threshold(dropout)) {
			return 1 / (1 - dropout)
		}
		return 0
	}
	got, err := t.results()
	if err != nil {
		return 0, err
	}
	x, bias, r := t.values("x"), t.values("bias"), t.values("r")
	var y, dx, dbias comparison
	for _, row := range sample(rows) {
		for i := row * cols; i < (row+1)*cols; i++ {
			y.add(got[0].At(i), float64(r[i])+factor(i)*(float64(x[i])+float64(bias[i%cols])))
		}
	}
	if !t.trains {
		return y.relative(), nil
	}
	dy := t.values("dy")
	for _, row := range sample(rows) {
		for i := row * cols; i < (row+1)*cols; i++ {
			dx.add(got[1].At(i), factor(i)*float64(dy[i]))
		}
	}
	for _, col := range sample(cols) {
		sum := 0.0
		for i := col; i < rows*cols; i += cols {
			sum += factor(i) * float64(dy[i])
		}
		dbias.add(got[2].At(col), sum)
	}
	return max(y.relative(), dx.relative(), dbias.relative()), nil
}

func buildGated(n *net, s size) node { return n.geglu(n.input("x", s["m"], s["k"]), s["n"]) }

func checkGated(t *trial, s size) (float64, error) {
	x, w, depth := t.values("x"), t.values("w"), s["k"]
	return gatedError(t, s, 1, func(row int, sums []float64) {
		for k := range depth {
			addScaled(sums, float64(x[row*depth+k]), w[k*len(sums):])
		}
	})
}

// gatedError checks a result that is scale times too large. matmul gives a row of the joined matmul.
func gatedError(t *trial, s size, scale float64, matmul func(row int, sums []float64)) (float64, error) {
	got, err := t.results()
	if err != nil {
		return 0, err
	}
	rows, n := sample(s["m"]), s["n"]
	sums := make([][]float64, len(rows))
	parallel.For(len(rows), func(i int) {
		sums[i] = make([]float64, 2*n)
		matmul(rows[i], sums[i])
	})
	var y comparison
	for i, row := range rows {
		for j, gate := range sums[i][:n] {
			gelu := gate / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(gate+0.044715*gate*gate*gate)))
			y.add(got[0].At(row*n+j)/scale, gelu*sums[i][n+j])
		}
	}
	return y.relative(), nil
}
