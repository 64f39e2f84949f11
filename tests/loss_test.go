package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/nn"
)

// head is a language model with no layers, whose embedding is tied.
type head struct {
	*net
	rows, classes      int
	tokens, labels     []int
	table, logits, hot *G.Node
}

// newHead leaves large inputs unbound, unless it is to run.
func newHead(dt tensor.Dtype, rows, classes, width int, runs bool) *head {
	h := &head{net: newNet(dt), rows: rows, classes: classes}
	h.tokens = lists.Tabulate(rows, func(i int) int { return i * i % min(classes, 97) })
	h.labels = lists.Tabulate(rows, func(i int) int { return classes - 1 - 37*i%classes })
	if h.table = h.unbound("table", classes, width); runs {
		accepted(G.Let(h.table, h.random(0.5, classes, width).Value()))
	}
	h.logits = must(G.Mul(must(G.ByIndices(h.table, h.ints(h.tokens...), 0)), must(G.Transpose(h.table))))
	return h
}

// reference is the mean loss and the table's gradient.
func (h *head) reference(t *testing.T) (loss float64, grad []float64) {
	table, width := floats(t, h.table.Value()), h.table.Shape()[1]
	grad, p := make([]float64, len(table)), make([]float64, h.classes)
	labels := map[int][]int{} // that follow each token
	for row, token := range h.tokens {
		labels[token] = append(labels[token], h.labels[row])
	}
	for token, labels := range labels {
		sum := 0.0
		for class := range p {
			logit := 0.0
			for k := range width {
				logit += table[token*width+k] * table[class*width+k]
			}
			p[class] = math.Exp(logit)
			sum += p[class]
		}
		dx := lists.Map(p, func(x float64) float64 { return x / sum * float64(len(labels)) })
		for _, label := range labels {
			loss -= math.Log(p[label]/sum) / float64(h.rows)
			dx[label]--
		}
		for class, x := range dx {
			for k, d := 0, x/float64(h.rows); k < width; k++ {
				grad[token*width+k] += d * table[class*width+k]
				grad[class*width+k] += d * table[token*width+k]
			}
		}
	}
	return loss, grad
}

func (h *head) shaped(x *G.Node, shape ...int) *G.Node { return must(G.Reshape(x, shape)) }

func (h *head) starts(step int) *G.Node {
	return h.ints(lists.Tabulate(h.rows, func(i int) int { return i * step })...)
}

func (h *head) flatLabels() *G.Node {
	return h.ints(lists.Tabulate(h.rows, func(i int) int { return i*h.classes + h.labels[i] })...)
}

func (h *head) pick(x, indices *G.Node) *G.Node {
	return must(G.ByIndices(h.shaped(x, h.rows*h.classes), indices, 0))
}

func (h *head) alongRows(op func(a, b *G.Node, left, right []byte) (*G.Node, error), x, column *G.Node) *G.Node {
	return must(op(x, h.shaped(column, h.rows, 1), nil, []byte{1}))
}

func (h *head) compared() *G.Node {
	classes := h.input(lists.Tabulate(h.classes, func(i int) float64 { return float64(i) }), 1, h.classes)
	labels := h.input(lists.Map(h.labels, func(l int) float64 { return float64(l) }), h.rows, 1)
	return must(G.BroadcastEq(classes, labels, true, []byte{0}, []byte{1}))
}

func (h *head) oneHot() *G.Node {
	if h.hot = h.unbound("targets", h.rows, h.classes); h.table.Value() != nil {
		data := tensor.New(tensor.Of(h.dt), tensor.WithShape(h.rows, h.classes))
		for row, label := range h.labels {
			data.Set(row*h.classes+label, h.number(1).Data())
		}
		accepted(G.Let(h.hot, data))
	}
	return h.hot
}

func (h *head) logProbabilities() *G.Node { return must(G.LogSoftMax(h.logits)) }
func logSumExp(x *G.Node) *G.Node         { return must(G.Log(must(G.Sum(must(G.Exp(x)), 1)))) }
func negatedMean(x *G.Node) *G.Node       { return must(G.Neg(must(G.Mean(x)))) }

// lossSpellings all give the mean cross entropy. Those with a matrix of targets are cut into blocks, but have no labels to fuse.
var lossSpellings = map[string]func(h *head) *G.Node{
	"nn": func(h *head) *G.Node {
		return must(nn.CrossEntropy(h.logits, h.ints(h.labels...), nn.CrossEntropyOptions{}))
	},
	"ByIndices": func(h *head) *G.Node { return negatedMean(h.pick(h.logProbabilities(), h.flatLabels())) },
	"ByIndices of negated logs of SoftMax": func(h *head) *G.Node {
		return must(G.Mean(h.pick(must(G.Neg(must(G.Log(must(G.SoftMax(h.logits)))))), h.flatLabels())))
	},
	"Log of ByIndices": func(h *head) *G.Node {
		return negatedMean(must(G.Log(h.pick(must(G.SoftMax(h.logits)), h.flatLabels()))))
	},
	"ByIndices of sequences, at starts plus labels": func(h *head) *G.Node {
		logs := must(nn.LogSoftMax(h.shaped(h.logits, 2, h.rows/2, h.classes), -1))
		return negatedMean(h.pick(logs, must(G.Add(h.ints(h.labels...), h.starts(h.classes)))))
	},
	"ByIndices at positions times classes plus labels": func(h *head) *G.Node {
		starts := must(G.Mul(h.starts(1), G.NewConstant(h.classes)))
		return negatedMean(h.pick(h.logProbabilities(), must(G.Add(starts, h.ints(h.labels...)))))
	},
	"a softmax that is written out": func(h *head) *G.Node {
		exps := must(G.Exp(h.logits))
		return negatedMean(h.pick(must(G.Log(h.alongRows(G.BroadcastHadamardDiv, exps, must(G.Sum(exps, 1))))), h.flatLabels()))
	},
	"a log-softmax that is written out": func(h *head) *G.Node {
		shifted := h.alongRows(G.BroadcastSub, h.logits, must(G.Max(h.logits, 1)))
		return negatedMean(h.pick(h.alongRows(G.BroadcastSub, shifted, logSumExp(shifted)), h.flatLabels()))
	},
	"the normalizer less the logit": func(h *head) *G.Node {
		largest := must(G.Max(h.logits, 1))
		normalizer := must(G.Add(largest, logSumExp(h.alongRows(G.BroadcastSub, h.logits, largest))))
		return must(G.Mean(must(G.Sub(normalizer, h.pick(h.logits, h.flatLabels())))))
	},
	"compared labels": func(h *head) *G.Node {
		return negatedMean(must(G.Sum(must(G.HadamardProd(h.compared(), h.logProbabilities())), 1)))
	},
	"compared labels, in one mean": func(h *head) *G.Node {
		all := must(G.Mean(must(G.Neg(must(G.HadamardProd(must(G.Log(must(G.SoftMax(h.logits)))), h.compared()))))))
		return must(G.Mul(all, h.constant(float64(h.classes))))
	},
	"targets": func(h *head) *G.Node {
		return negatedMean(must(G.Sum(must(G.HadamardProd(h.oneHot(), h.logProbabilities())), 1)))
	},
	"targets, in one mean": func(h *head) *G.Node {
		all := negatedMean(must(G.HadamardProd(must(G.Log(must(G.SoftMax(h.logits)))), h.oneHot())))
		return must(G.Mul(all, h.constant(float64(h.classes))))
	},
}

func (h *head) train(t *testing.T, spelling string) *G.Node {
	loss := lossSpellings[spelling](h)
	_, err := G.Grad(loss, h.table)
	check(t, err)
	return loss
}

func TestSpellingsOfTheLossNeverHoldAllLogits(t *testing.T) {
	const rows, classes, width = 16384, 50257, 256
	for name := range lossSpellings {
		t.Run(name, func(t *testing.T) {
			h := newHead(tensor.Float32, rows, classes, width, false)
			loss := h.train(t, name)
			for _, target := range []fusegraph.Option{fusegraph.WithTarget("sm_90a"), onCPU} {
				r, err := fusegraph.Explain(h.ExprGraph, target, fusegraph.WithPrecision(fusegraph.BF16), fusegraph.WithOutputs(loss))
				check(t, err)
				limit, fused := 2*rows*classes*3/4, 1
				if h.hot != nil {
					limit, fused = limit+4*rows*classes, 0
				}
				if r.PeakBytes > limit || r.Count("cross_entropy") != fused {
					t.Fatalf("want %d fused losses in at most %d bytes, got\n%v\n%s", fused, limit, r, r.Plan())
				}
			}
		})
	}
}

func TestSpellingsOfTheLossAgree(t *testing.T) {
	const rows, classes, width = 270, 4099, 3 // two blocks on the CPU
	wantLoss, wantGrad := newHead(tensor.Float64, rows, classes, width, true).reference(t)
	for name := range lossSpellings {
		t.Run(name, func(t *testing.T) {
			eachDevice(t, func(t *testing.T, device fusegraph.Option) {
				h := newHead(tensor.Float64, rows, classes, width, true)
				loss := h.train(t, name)
				runOnce(t, h.ExprGraph, device, fusegraph.WithOutputs(loss))
				wantClose(t, "loss", floats(t, loss.Value()), list{wantLoss}, 1e-12)
				wantClose(t, "gradient", gradient(t, h.table), wantGrad, 1e-12)
			})
		})
	}
}

func TestBlocksOfLogitsOnAGPU(t *testing.T) {
	needGPU(t)
	const rows, classes, width = 4500, 16411, 16
	wantLoss, wantGrad := newHead(tensor.Float64, rows, classes, width, true).reference(t)
	for _, c := range []struct {
		spelling  string
		precision fusegraph.Precision
		tolerance float64
	}{{"nn", fusegraph.Native, 1e-5}, {"nn", fusegraph.BF16, 2e-2}, {"nn", fusegraph.FP16, 4e-3}, {"targets", fusegraph.BF16, 2e-2}} {
		t.Run(fmt.Sprint(c.precision, " ", c.spelling), func(t *testing.T) {
			h := newHead(tensor.Float32, rows, classes, width, true)
			loss := h.train(t, c.spelling)
			runOnce(t, h.ExprGraph, fusegraph.WithDevice("cuda"), fusegraph.WithPrecision(c.precision), fusegraph.WithOutputs(loss))
			wantClose(t, "loss", floats(t, loss.Value()), list{wantLoss}, c.tolerance/10)
			wantClose(t, "gradient", gradient(t, h.table), wantGrad, c.tolerance)
		})
	}
}

func TestALabelOutOfRangeNamesItsRow(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		fails := func(spelling string, bad map[int]int, want string) {
			t.Helper()
			h := newHead(tensor.Float32, 6, 5, 2, true)
			for row, label := range bad {
				h.labels[row] = label
			}
			wantError(t, machine(t, h.ExprGraph, device, fusegraph.WithOutputs(h.train(t, spelling))).RunAll(), want)
		}
		for name := range lossSpellings {
			if !strings.Contains(name, "compared") && !strings.Contains(name, "targets") {
				fails(name, map[int]int{4: 11, 5: 5}, "row 4: index 11 is outside [0, 5)")
			}
			if strings.Contains(name, "plus labels") { // these would reach into another row
				fails(name, map[int]int{1: 5}, "row 1: index 5 is outside [0, 5)")
				fails(name, map[int]int{3: -1}, "row 3: index -1 is outside [0, 5)")
			}
		}
		// Flat indices may choose from any row, and are then a plain lookup.
		fails("ByIndices", map[int]int{0: 7, 4: 11, 5: 5}, "row 4: index 31 is outside [0, 30)")
	})
}

func TestIndicesThatLeaveTheirRowsKeepTheirMeaning(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float64)
		logits, indices := n.input(list{0, math.Log(3), 0, 0}, 2, 2), n.ints(0, 0)
		picked := must(G.ByIndices(must(G.Reshape(must(G.SoftMax(logits)), tensor.Shape{4})), indices, 0))
		m := machine(t, n.ExprGraph, device)
		for _, c := range []struct {
			indices []int
			want    list
			fused   int
		}{{[]int{1, 2}, list{0.75, 0.5}, 1}, {[]int{1, 0}, list{0.75, 0.25}, 0}} {
			check(t, G.Let(indices, tensor.New(tensor.WithBacking(slices.Clone(c.indices)))))
			check(t, m.RunAll())
			wantClose(t, fmt.Sprint(c.indices), floats(t, picked.Value()), c.want, 1e-12)
			if got := m.Report().Count("cross_entropy"); got != c.fused {
				t.Errorf("%v: got %d fused losses, want %d", c.indices, got, c.fused)
			}
		}
	})
}

func TestBlocksOfLogitsWithOtherOptions(t *testing.T) {
	const rows, classes, width = 1056, 4128, 32
	wantLoss, wantGrad := newHead(tensor.Float64, rows, classes, width, true).reference(t)
	for name, c := range map[string]struct {
		options   []fusegraph.Option
		tolerance float64
	}{
		"FP16":            {[]fusegraph.Option{fusegraph.WithPrecision(fusegraph.FP16)}, 4e-3},
		"FP8":             {[]fusegraph.Option{fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8()}, 0.2},
		"a mesh":          {[]fusegraph.Option{twoRanks}, 1e-5},
		"watched for NaN": {[]fusegraph.Option{fusegraph.WithNaNWatch()}, 1e-5},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHead(tensor.Float32, rows, classes, width, true)
			loss := h.train(t, "ByIndices")
			if c.options = append(c.options, onCPU, fusegraph.WithOutputs(loss)); name == "a mesh" {
				c.options = append(c.options, fusegraph.WithSharding(h.table, "x"))
			}
			runOnce(t, h.ExprGraph, c.options...)
			wantClose(t, "loss", floats(t, loss.Value()), list{wantLoss}, c.tolerance/10)
			wantClose(t, "gradient", gradient(t, h.table), wantGrad, c.tolerance)
		})
	}
}

func TestASumOfGradientsGrowsInPlaceAndSurvivesABadLabel(t *testing.T) {
	const rows, classes, width = 600, 4100, 8
	_, want := newHead(tensor.Float64, rows, classes, width, true).reference(t)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		h := newHead(tensor.Float32, rows, classes, width, true)
		loss := h.train(t, "nn")
		m := machine(t, h.ExprGraph, device, fusegraph.WithOutputs(loss), fusegraph.WithResident(h.table), fusegraph.BindDualValues(h.table))
		check(t, m.RunAll())
		good := h.labels[rows-1]
		h.labels[rows-1] = classes
		wantError(t, m.RunAll(), "row 599")
		h.labels[rows-1] = good
		check(t, m.RunAll())
		check(t, m.Download())
		wantClose(t, "gradient", gradient(t, h.table), lists.Map(want, func(x float64) float64 { return 2 * x }), 1e-5)
	})
}
