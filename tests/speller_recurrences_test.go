package tests

import (
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/nn"
)

// unrolled is the sizes of a recurrent net.
type unrolled struct{ steps, batch, width, classes, layers int }

// recurrences is a recurrent net that is unrolled by hand.
func (s *speller) recurrences() *G.Node {
	return s.recurrent(unrolled{s.size(4, 5, 3, 7), s.size(3, 2, 17), s.size(6, 3, 8, 21), s.size(7, 16), s.size(1, 1, 2)})
}

// recurrentSpeller writes the steps of one net, whose values are [batch, width], [width, batch] or vectors.
type recurrentSpeller struct {
	*speller
	unrolled
	form string
}

// axis is the one that counts units.
func (s recurrentSpeller) axis() int { return map[string]int{"rows": 1}[s.form] }

func (s recurrentSpeller) shape(width int) []int {
	return map[string][]int{"rows": {s.batch, width}, "columns": {width, s.batch}, "vectors": {width}}[s.form]
}

// linear returns a function that multiplies by the same new weights at each call.
func (s recurrentSpeller) linear(in, out int) func(x *G.Node) *G.Node {
	deviation := 1 / math.Sqrt(float64(in))
	if s.form != "rows" {
		w := s.weight(deviation, out, in)
		return func(x *G.Node) *G.Node { return must(G.Mul(w, x)) }
	}
	var w *G.Node
	if s.pick("weights", "plain", "transposed") == "transposed" {
		w = must(G.Transpose(s.weight(deviation, out, in)))
	} else {
		w = s.weight(deviation, in, out)
	}
	return func(x *G.Node) *G.Node { return must(G.Mul(x, w)) }
}

// affine is linear with a bias.
func (s recurrentSpeller) affine(in, out int) func(x *G.Node) *G.Node {
	multiply := s.linear(in, out)
	switch s.form {
	case "rows":
		bias := s.weight(0.3, 1, out)
		return func(x *G.Node) *G.Node { return must(G.BroadcastAdd(multiply(x), bias, nil, []byte{0})) }
	case "columns":
		bias := s.weight(0.3, out, 1)
		return func(x *G.Node) *G.Node { return must(G.BroadcastAdd(multiply(x), bias, nil, []byte{1})) }
	}
	bias := s.weight(0.3, out)
	return func(x *G.Node) *G.Node { return must(G.Add(multiply(x), bias)) }
}

// each returns a function that gives n gates' parts of a product, from weights that are joined or separate.
func (s recurrentSpeller) each(n int, joined bool, product func(out int) func(x, h *G.Node) *G.Node) func(x, h *G.Node) G.Nodes {
	if !joined || n == 1 {
		gates := lists.Tabulate(n, func(int) func(x, h *G.Node) *G.Node { return product(s.width) })
		return func(x, h *G.Node) G.Nodes { return lists.Tabulate(n, func(i int) *G.Node { return gates[i](x, h) }) }
	}
	all := product(n * s.width)
	return func(x, h *G.Node) G.Nodes {
		sums := all(x, h)
		return lists.Tabulate(n, func(i int) *G.Node {
			if s.form == "rows" {
				return lastAxis(sums, i*s.width, (i+1)*s.width)
			}
			return must(G.Slice(sums, G.S(i*s.width, (i+1)*s.width)))
		})
	}
}

// cell returns a function that takes a layer from one step to the next.
func (s recurrentSpeller) cell() func(x *G.Node) *G.Node {
	kind := s.pick("cell", "LSTM", "GRU", "GRU with a late reset", "plain")
	joined, together := s.pick("gates", "joined", "separate") == "joined", s.pick("input and state", "apart", "concatenated") == "concatenated"
	sums := func(out int) func(x, h *G.Node) *G.Node {
		if together {
			both := s.affine(2*s.width, out)
			return func(x, h *G.Node) *G.Node { return both(must(G.Concat(s.axis(), x, h))) }
		}
		fromInput, fromState := s.affine(s.width, out), s.linear(s.width, out)
		return func(x, h *G.Node) *G.Node { return must(G.Add(fromInput(x), fromState(h))) }
	}
	times, plus := func(a, b *G.Node) *G.Node { return must(G.HadamardProd(a, b)) }, func(a, b *G.Node) *G.Node { return must(G.Add(a, b)) }
	sigmoid, tanh := func(x *G.Node) *G.Node { return must(G.Sigmoid(x)) }, func(x *G.Node) *G.Node { return must(G.Tanh(x)) }
	h := s.weight(0.5, s.shape(s.width)...)
	blend := func(z, candidate *G.Node) *G.Node {
		return plus(candidate, times(sigmoid(z), must(G.Sub(h, candidate))))
	}
	var next func(x *G.Node) *G.Node
	switch kind {
	case "LSTM":
		gates, c := s.each(4, joined, sums), s.random(0.5, s.shape(s.width)...)
		next = func(x *G.Node) *G.Node {
			z := gates(x, h)
			c = plus(times(sigmoid(z[1]), c), times(sigmoid(z[0]), tanh(z[2])))
			return times(sigmoid(z[3]), tanh(c))
		}
	case "GRU":
		gates, candidate := s.each(2, joined, sums), sums(s.width)
		next = func(x *G.Node) *G.Node {
			z := gates(x, h)
			return blend(z[1], tanh(candidate(x, times(sigmoid(z[0]), h))))
		}
	case "GRU with a late reset":
		ofFirst := func(out int) func(x, _ *G.Node) *G.Node {
			f := s.affine(s.width, out)
			return func(x, _ *G.Node) *G.Node { return f(x) }
		}
		fromInput, fromState := s.each(3, joined, ofFirst), s.each(3, joined, ofFirst)
		next = func(x *G.Node) *G.Node {
			a, b := fromInput(x, nil), fromState(h, nil)
			return blend(plus(a[1], b[1]), tanh(plus(a[2], times(sigmoid(plus(a[0], b[0])), b[2]))))
		}
	default:
		sum := sums(s.width)
		next = func(x *G.Node) *G.Node { return tanh(sum(x, h)) }
	}
	return func(x *G.Node) *G.Node {
		h = next(x)
		return h
	}
}

// sequence returns each step's input.
func (s recurrentSpeller) sequence() G.Nodes {
	source := s.pick("a step's input", "is looked up", "is its own", "is a slice")
	if source == "is its own" {
		return lists.Tabulate(s.steps, func(int) *G.Node { return s.weight(1, s.shape(s.width)...) })
	}
	if source == "is a slice" {
		all := s.weight(1, append([]int{s.steps}, s.shape(s.width)...)...)
		return lists.Tabulate(s.steps, func(t int) *G.Node { return must(G.Slice(all, G.S(t))) })
	}
	table := s.weight(1, s.classes, s.width)
	return lists.Tabulate(s.steps, func(int) *G.Node {
		if s.form == "vectors" {
			return must(G.Slice(table, G.S(s.rand.IntN(s.classes))))
		}
		x := s.rows(table, s.labels())
		if s.form == "columns" {
			return must(G.Transpose(x))
		}
		return x
	})
}

func (s recurrentSpeller) labels() []int {
	return lists.Tabulate(s.batch, func(int) int { return s.rand.IntN(s.classes) })
}

func (s *speller) recurrent(sizes unrolled) *G.Node {
	s.mixed = true
	r := recurrentSpeller{s, sizes, s.pick("values are", "rows", "columns", "vectors")}
	xs, drops := r.sequence(), s.pick("between layers", "nothing", "dropout") == "dropout"
	for range r.layers {
		step, order := r.cell(), lists.Iota(r.steps)
		if s.pick("time runs", "forward", "forward", "backward") == "backward" {
			slices.Reverse(order)
		}
		for _, t := range order {
			if drops {
				xs[t], s.drops = must(nn.Dropout(xs[t], 0.25)), true // Gorgonia would merge its own, where a token repeats
			}
			xs[t] = step(xs[t])
		}
	}
	if s.pick("a state is", "not read", "not read", "read") == "read" {
		s.read = append(s.read, xs[1])
	}
	result := s.pick("the result", "sums each step's loss", "joins the states", "joins the predictions", "is one prediction")
	if result == "joins the states" {
		return must(G.Concat(0, xs...))
	}
	project := r.affine(r.width, r.classes)
	switch result {
	case "joins the predictions":
		return must(G.Concat(0, lists.Tabulate(r.steps, func(t int) *G.Node { return must(G.SoftMax(project(xs[t]), r.axis())) })...))
	case "is one prediction":
		return project(must(G.Add(xs[0], xs[r.steps-1])))
	}
	loss := r.loss(project(xs[0]))
	for _, x := range xs[1:] {
		loss = must(G.Add(loss, r.loss(project(x))))
	}
	return must(G.Mul(loss, s.input(list{1, -0.5}, 2)))
}

func (s recurrentSpeller) loss(logits *G.Node) *G.Node {
	switch s.form {
	case "rows":
		return must(nn.CrossEntropy(logits, s.ints(s.labels()), nn.CrossEntropyOptions{}))
	case "vectors":
		return must(G.Neg(must(G.Slice(must(G.Log(must(G.SoftMax(logits)))), G.S(s.rand.IntN(s.classes))))))
	}
	return must(G.Mean(must(G.Square(must(G.Sub(logits, s.random(1, logits.Shape()...)))))))
}
