package main

import (
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/nn"
)

var attention = family{
	name: "attention", build: buildAttention, check: checkAttention, work: attentionWork,
	elements: func(s size, trains bool) int {
		n := 2 * s["batch"] * (s["heads"] + s["kv_heads"]) * s["length"] * s["dim"]
		if trains { // backward reads all of those again, and a gradient of each is read or written
			return 3 * n
		}
		return n
	},
}

// decoding is one query a head, which sees every key.
var decoding = family{
	name: "decoding", build: buildDecoding, check: checkDecoding,
	work: func(s size) (float64, float64) {
		return float64(4 * s["batch"] * s["heads"] * s["length"] * s["dim"]), 1
	},
	elements: func(s size, _ bool) int { return 2 * s["batch"] * (s["heads"] + s["kv_heads"]*s["length"]) * s["dim"] },
}

func buildDecoding(n *net, s size) node {
	cache := func(name string) node { return n.input(name, s["batch"], s["kv_heads"], s["length"], s["dim"]) }
	return G.Must(nn.Attention(n.input("q", s["batch"], s["heads"], 1, s["dim"]), cache("k"), cache("v"), nn.AttentionOptions{}))
}

func checkDecoding(t *trial, s size) (float64, error) {
	got, err := t.output()
	if err != nil {
		return 0, err
	}
	var y comparison
	for _, head := range sample(s["batch"] * s["heads"]) {
		base := head / (s["heads"] / s["kv_heads"]) * s["length"] * s["dim"]
		r := attendRow(t, s, head*s["dim"], s["length"]-1, t.values("k")[base:], t.values("v")[base:])
		for i, want := range r.y {
			y.add(got.At(r.at+i), want)
		}
	}
	return y.relative(), nil
}

// tailKeys is how many of the last keys have their gradients checked. Few queries see those.
const tailKeys = 32

func buildAttention(n *net, s size) node {
	operand := func(name, heads string) node {
		return n.learn(n.input(name, s["batch"], s[heads], s["length"], s["dim"]))
	}
	return n.attend(operand("q", "heads"), operand("k", "kv_heads"), operand("v", "kv_heads"), s)
}

// visible is the range of keys that a query sees.
func visible(s size, query int) (first, end int) {
	if s["left"] >= 0 {
		first = max(query-s["left"], 0)
	}
	return first, min(query+s["right"]+1, s["length"])
}

// attentionWork counts visible pairs only: two matmuls forward, and five backward.
func attentionWork(s size) (amount, training float64) {
	pairs := 0
	for query := range s["length"] {
		first, end := visible(s, query)
		pairs += end - first
	}
	return float64(4 * s["batch"] * s["heads"] * pairs * s["dim"]), 3.5
}

// queryRow is the float64 reference for one query. p and ds are by key, from first on.
type queryRow struct {
	at, first    int // at is its offset in q, y and their gradients
	y, dq, p, ds []float64
}

func attendRow(t *trial, s size, at, query int, k, v []float32) queryRow {
	dim, scale := s["dim"], 1/math.Sqrt(float64(s["dim"]))
	first, end := visible(s, query)
	r := queryRow{at: at, first: first, y: make([]float64, dim), dq: make([]float64, dim)}
	q, sum := t.values("q")[at:at+dim], 0.0
	for key := first; key < end; key++ { // scores are near 0, so exp needs no shift
		r.p = append(r.p, math.Exp(scale*dot(q, k[key*dim:])))
		sum += r.p[key-first]
	}
	for j := range r.p {
		r.p[j] /= sum
		addScaled(r.y, r.p[j], v[(first+j)*dim:])
	}
	if !t.trains {
		return r
	}
	dy := t.values("dy")[at : at+dim]
	mean := dot(r.y, dy)
	for j, p := range r.p {
		r.ds = append(r.ds, scale*p*(dot(dy, v[(first+j)*dim:])-mean))
		addScaled(r.dq, r.ds[j], k[(first+j)*dim:])
	}
	return r
}

// checkAttention checks the first KV head and the last, with their query heads.
func checkAttention(t *trial, s size) (float64, error) {
	got, err := t.results()
	if err != nil {
		return 0, err
	}
	length, dim, group := s["length"], s["dim"], s["heads"]/s["kv_heads"]
	tail, queries := max(length-tailKeys, 0), sample(length)
	for query := max(tail-s["right"], 0); query < length; query++ {
		queries = append(queries, query)
	}
	slices.Sort(queries)
	queries = slices.Compact(queries)

	var errs [4]comparison // y, dq, dk, dv
	compare := func(which, at int, want []float64) {
		for i, w := range want {
			errs[which].add(got[which].At(at+i), w)
		}
	}
	for _, kvHead := range []int{0, s["batch"]*s["kv_heads"] - 1} {
		base, rows := kvHead*length*dim, make([]queryRow, group*len(queries))
		parallel.For(len(rows), func(i int) {
			head, query := kvHead*group+i/len(queries), queries[i%len(queries)]
			rows[i] = attendRow(t, s, (head*length+query)*dim, query, t.values("k")[base:], t.values("v")[base:])
		})
		for _, r := range rows {
			if compare(0, r.at, r.y); t.trains {
				compare(1, r.at, r.dq)
			}
		}
		for key := tail; key < length && t.trains; key++ {
			dk, dv := keyGradients(t, rows, key, dim)
			compare(2, base+key*dim, dk)
			compare(3, base+key*dim, dv)
		}
	}
	return max(errs[0].relative(), errs[1].relative(), errs[2].relative(), errs[3].relative()), nil
}

// keyGradients needs rows to hold every query that sees the key.
func keyGradients(t *trial, rows []queryRow, key, dim int) (dk, dv []float64) {
	dk, dv = make([]float64, dim), make([]float64, dim)
	q, dy := t.values("q"), t.values("dy")
	for _, r := range rows {
		if j := key - r.first; j >= 0 && j < len(r.p) {
			addScaled(dk, r.ds[j], q[r.at:])
			addScaled(dv, r.p[j], dy[r.at:])
		}
	}
	return dk, dv
}
