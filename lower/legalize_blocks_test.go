package lower_test

import (
	"fmt"
	"math/rand/v2"
	"os"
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

func TestSoftTargetsTakeOneLoopForEachBlock(t *testing.T) {
	k := classifierCase(t, "y = reshape(reduce_sum(mul(targets, log_softmax(x axes=(1))) axes=(0,1))) type=f64[1]\nreturn y, grad(y, one, w count=1)")
	p := mustLower(t, k.Graph, plan.Options{Target: small{cpu.Open().Target()}})
	loops := countSteps(p, func(s *plan.Step) bool {
		l, ok := s.Work.(*plan.Loop)
		return ok && l.Cols == classes
	})
	if loops != countSteps(p, makesLogits) {
		t.Errorf("got\n%v", p)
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

// randomHead is a few ops on the logits x, each of earlier results. w0 and on are as wide as those, n0 and on are columns, and s0 and on scalars.
func randomHead(r *rand.Rand) string {
	counts, text := map[byte]int{'w': 2, 'n': 1, 's': 1}, `w0 = tanh(x)
		w1 = log_softmax(x axes=(1))
		n0 = reshape(cross_entropy(x, labels)) type=f64[18,1]
		s0 = reduce_sum(n0) axes=(0)`
	forms := []string{
		"w mul($w, targets)", "w sin(add($w, $w))", "w softmax($w) axes=(1)", "w mul($w, broadcast(sin($n) type=f64[18,37]))",
		"w sub($w, broadcast($s type=f64[18,37]))", "w reshape(softmax(reshape($w type=f64[3,6,37]) axes=(2))) type=f64[18,37]",
		"w add($w, broadcast(reduce_sum($w axes=(0)) type=f64[18,37]))", "w matmul(tanh(matmul($w, table)), w)", "w add($w, tied)",
		"n reduce_sum($w) axes=(1)", "n reduce_max(add($w, targets)) axes=(1)", "n mul(cos($n), broadcast($s type=f64[18,1]))", "n sub($n, $n)", "n mul($n, reduce_sum(sin(targets) axes=(1)))",
		"n reshape(cross_entropy($w, ids value=0.2)) type=f64[18,1]", "n reshape(transpose(reshape($n type=f64[3,6]) axes=(1,0))) type=f64[18,1]",
		"s sin(reduce_sum($n axes=(0)))", "s reduce_sum(sin(reduce_sum($w axes=(0)))) axes=(1)", "s reduce_sum(sin(matmul(transpose(h axes=(1,0)), $w))) axes=(0,1)",
		"s reshape(reduce_sum(sin(reduce_sum(reshape($w type=f64[3,6,37]) axes=(0,2))) axes=(1))) type=f64[1,1]",
	}
	for range 2 + r.IntN(6) {
		form := forms[r.IntN(len(forms))]
		text += fmt.Sprintf("\n%c%d = %s", form[0], counts[form[0]], os.Expand(form[2:], func(kind string) string {
			return fmt.Sprint(kind, max(r.IntN(counts[kind[0]]), r.IntN(counts[kind[0]])))
		}))
		counts[form[0]]++
	}
	return text + fmt.Sprintf("\ny = reshape(add(s%d, reduce_sum(mul(w%d, broadcast(n%d type=f64[18,37])) axes=(0,1)))) type=f64[1]", counts['s']-1, counts['w']-1, counts['n']-1)
}

func TestBlocksKeepTheValuesOfRandomHeads(t *testing.T) {
	const programs = 50
	cut := 0
	for seed := range uint64(programs) {
		text := randomHead(rand.New(rand.NewPCG(seed, 0))) + train + ", grad(y, one, table count=1)"
		k := classifierCase(t, text)
		p := mustLower(t, k.Graph, plan.Options{Target: small{cpu.Open().Target()}})
		if err := k.Check(cpu.Open(), p, 1e-9); err != nil {
			t.Fatalf("%v\n%s", err, text)
		}
		if countSteps(p, makesLogits) >= 4 {
			cut++
		}
	}
	if cut < programs/2 {
		t.Errorf("only %d of %d programs were cut into blocks", cut, programs)
	}
}
