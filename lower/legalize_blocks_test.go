package lower_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

// small is a target that cuts even small logits into blocks: of 5 rows in float64 training.
type small struct{ plan.Target }

func (small) Traits() plan.Traits { return plan.Traits{Block: plan.RowBlock{Rows: 20, Bytes: 1}} }

const (
	rows, classes = 18, 37
	head          = `h = input() type=f64[18,3]
		table = input() type=f64[37,3]
		w = input() type=f64[3,37]
		b = input() type=f64[1,37]
		labels = const() type=i64[18] data=(0,36,-1,5,5,7,8,9,1,-100,3,30,31,2,4,6,11,12)
		ids = const() type=i64[18] data=(1,1,2,3,5,8,13,21,34,0,36,1,7,7,9,10,11,12)
		targets = input() type=f64[18,37]
		one = fill() type=f64[1] value=1
		x = add(matmul(h, w), broadcast(b type=f64[18,37]))
		tied = matmul(tanh(gather(table, ids axes=(0))), transpose(table axes=(1,0)))
		`
	train = "\nreturn y, grad(y, one, h count=1), grad(y, one, w count=1), grad(y, one, b count=1)"
)

// classifierCase gives a graph its inputs.
func classifierCase(t *testing.T, text string) randgraph.Case {
	t.Helper()
	return withInputs(mustParse(t, head+text))
}

func countSteps(p *plan.Plan, is func(*plan.Step) bool) (n int) {
	for _, s := range p.Steps {
		if is(s) {
			n++
		}
	}
	return n
}

func makesLogits(s *plan.Step) bool {
	g, ok := s.Work.(*plan.GEMM)
	return ok && g.N == classes && g.B.Buffer.Class == plan.Input
}

func TestLogitsAreNeverWhole(t *testing.T) {
	const mean = "y = reduce_sum(cross_entropy(x, labels value=0.1) axes=(0))"
	for name, c := range map[string]struct {
		text    string
		matmuls int
	}{
		"labels":     {mean + train, 4},
		"evaluation": {mean + "\nvalues, columns = top_k(x) count=2\nreturn y, values, convert(columns type=f64[18,2])", 9},
		"tied":       {"y = reduce_sum(cross_entropy(tied, labels) axes=(0))\nreturn y, grad(y, one, table count=1)", 4},
		"soft targets": {
			"y = reshape(reduce_sum(mul(targets, log_softmax(x axes=(1))) axes=(0,1))) type=f64[1]" + train, 4},
		"sequences, with a cap": {`logs = log(softmax(reshape(tanh(x) type=f64[2,9,37]) axes=(2)))
			each = reduce_sum(mul(logs, exp(reshape(targets type=f64[2,9,37]))) axes=(1,2))
			y = reshape(reduce_sum(each axes=(0))) type=f64[1]` + train, 4},
		"a function of each row's loss": {"y = reduce_sum(sin(cross_entropy(x, labels)) axes=(0))" + train, 4},
		"a function of all rows' loss":  {"y = sin(reduce_sum(cross_entropy(x, labels) axes=(0)))" + train, 8},
		"two heads": {"y = reduce_sum(add(cross_entropy(x, labels), cross_entropy(tied, labels)) axes=(0))\n" +
			"return y, grad(y, one, table count=1), grad(y, one, w count=1)", 8},
	} {
		t.Run(name, func(t *testing.T) {
			k := classifierCase(t, c.text)
			for _, target := range []plan.Target{cpu.Open().Target(), withLossKernel{cpu.Open().Target()}} {
				p := mustLower(t, k.Graph, plan.Options{Target: small{target}})
				whole := slices.ContainsFunc(p.Buffers, func(b *plan.Buffer) bool { return b.Class == plan.Arena && b.Len >= rows*classes })
				if whole || p.ArenaBytes >= 2*rows*classes*8 || countSteps(p, makesLogits) != c.matmuls {
					t.Errorf("want %d matmuls for blocks of logits, one alive at a time; got\n%v", c.matmuls, p)
				}
			}
			if err := k.Check(cpu.Open(), mustLower(t, k.Graph, plan.Options{Target: small{cpu.Open().Target()}}), 1e-12); err != nil {
				t.Error(err)
			}
		})
	}
}

// withLossKernel is a target that has a step for the loss.
type withLossKernel struct{ plan.Target }

func (t withLossKernel) CanFuse(w plan.Work) error {
	if _, isLoss := w.(*plan.CrossEntropy); isLoss {
		return nil
	}
	return t.Target.CanFuse(w)
}

func TestTheGradientReplacesLogitsThatNothingElseReads(t *testing.T) {
	for also, inPlace := range map[string]bool{"": true, ", x": false} {
		k := classifierCase(t, "y = reduce_sum(cross_entropy(x, labels) axes=(0))"+train+also)
		p := mustLower(t, k.Graph, plan.Options{Target: small{withLossKernel{cpu.Open().Target()}}})
		steps := countSteps(p, func(s *plan.Step) bool {
			c, ok := s.Work.(*plan.CrossEntropy)
			return ok && c.Losses.Buffer != nil && c.Gradient.Buffer != nil && (c.Gradient.Buffer == c.Logits.Buffer) == inPlace
		})
		if steps != countSteps(p, makesLogits) || (steps > 1) != inPlace {
			t.Errorf("want one step for each block's loss and gradient, in place: %t; got\n%v", inPlace, p)
		}
	}
}

func TestEmbeddingGradientTouchesOnlyItsRows(t *testing.T) {
	const scatter = "scatter(h, ids type=f64[37,3] axes=(0))"
	for name, c := range map[string]struct {
		text, want string
		inPlace    bool
	}{
		"onto a sum":        {"add(table, " + scatter + ")", "scatter_add", true},
		"beside a sum":      {"add(table, " + scatter + ")", "elementwise scatter_add", false},
		"twice":             {"add(" + scatter + ", scatter(neg(sin(h)), ids type=f64[37,3] axes=(0)))", "scatter elementwise scatter_add", false},
		"tied":              {"add(" + scatter + ", matmul(transpose(targets axes=(1,0)), h))", "matmul scatter_add", false},
		"tied, onto a sum":  {"add(table, add(" + scatter + ", matmul(transpose(targets axes=(1,0)), h)))", "matmul scatter_add", true},
		"onto what is read": {"add(table, " + scatter + "), sin(table)", "elementwise scatter_add elementwise", true},
	} {
		t.Run(name, func(t *testing.T) {
			k, opts := classifierCase(t, "return "+c.text), plan.Options{}
			if err := k.Check(cpu.Open(), mustLower(t, k.Graph, opts), 1e-12); err != nil {
				t.Error(err)
			}
			if c.inPlace {
				opts.InPlace = map[int]int{0: 1}
			}
			p := mustLower(t, k.Graph, opts)
			tables := slices.ContainsFunc(p.Buffers, func(b *plan.Buffer) bool { return b.Class == plan.Arena && b.Len == classes*3 })
			if got := stepNames(p); len(k.Graph.Outputs) == 1 && (tables || len(strings.Fields(got)) != len(strings.Fields(c.want))) || len(k.Graph.Outputs) > 1 && !tables {
				t.Errorf("want the steps %q, got\n%v", c.want, p)
			}
		})
	}
}
