package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// checkedSteps is how many of the first steps must agree with PyTorch's.
const checkedSteps = 4

// maskSeed lets the peer draw the same dropout masks for those steps.
const maskSeed = 0

// realCase is a published model, timed by the wall clock over steps that run back to back.
type realCase struct {
	name, title string
	model       *architecture
	size        size
	peers       bar
	native      bool // it runs in its own type, whatever -precision says
}

func gpt2Size(batch, length int) size {
	return size{"batch": batch, "length": length, "width": 768, "heads": 12, "layers": 12, "vocabulary": 50257, "positions": 1024}
}

func bertSize(batch int) size {
	return size{"batch": batch, "length": 128, "width": 768, "heads": 12, "layers": 12, "vocabulary": 30522, "positions": 512}
}

func llamaSize(batch int) size {
	return size{
		"batch": batch, "position": 512, "positions": 1024, "vocabulary": 128256,
		"width": 2048, "ffn": 8192, "heads": 32, "kv_heads": 8, "dim": 64, "layers": 16,
	}
}

func realCases() []realCase {
	peers := bar{"compile", "max-autotune"}
	resnet50 := size{"batch": 128, "side": 224, "channels": 64, "blocks1": 3, "blocks2": 4, "blocks3": 6, "blocks4": 3, "classes": 1000}
	digits := size{"batch": 100, "side": 28, "channels": 32, "hidden": 625, "classes": 10}
	words := size{"batch": 64, "length": 35, "width": 650, "layers": 2, "vocabulary": 10000}
	return []realCase{
		{"T1", "GPT-2 124M training, 16 × 1024", &gpt2, gpt2Size(16, 1024), peers, false},
		{"T2", "GPT-2 124M training, 4 × 256", &gpt2, gpt2Size(4, 256), peers, false},
		{"T3", "GPT-2 124M training, 4 × 256, float32", &gpt2, gpt2Size(4, 256), peers, true},
		{"T4", "BERT base inference, 64 × 128", &bert, bertSize(64), peers, false},
		{"T5", "BERT base inference, 1 × 128", &bert, bertSize(1), peers, false},
		{"T6", "Llama 3.2 1B decoding, batch 1", &llama, llamaSize(1), peers, false},
		{"T7", "Llama 3.2 1B decoding, batch 32", &llama, llamaSize(32), peers, false},
		{"V1", "ResNet-50 training, 128 × 224²", &resnetTraining, resnet50, peers, false},
		{"V2", "ResNet-50 inference, 128 × 224²", &resnetInference, resnet50, peers, false},
		{"V3", "MNIST convnet training, batch 100, float64", &mnist, digits, peers, true},
		{"L1", "LSTM training, 64 × 35", &lstm, words, peers, false},
		{"L2", "LSTM training, 64 × 35, float32", &lstm, words, peers, true},
	}
}

// runner is a real model on a machine, with its weights resident.
type runner struct {
	*net
	at      *stand
	model   *architecture
	result  node
	machine *fusegraph.Machine
	solver  *fusegraph.Solver // nil unless it trains
	learned []G.ValueGrad
}

func (r *runner) open() (err error) {
	resident := slices.Clone(r.inputs)
	options := []fusegraph.Option{fusegraph.WithDevice(r.at.device), fusegraph.WithPrecision(r.at.precision), fusegraph.WithOutputs(r.result), fusegraph.WithSeed(maskSeed)}
	switch {
	case r.model.mode == train:
		if _, err := G.Grad(r.result, r.wrt...); err != nil {
			return err
		}
		r.solver, r.learned = fusegraph.NewAdamSolver(G.WithLearnRate(learnRate)), G.NodesToValueGrads(r.wrt)
	case r.model.decodes:
		resident = slices.DeleteFunc(resident, func(x node) bool { return x.Dtype() == tensor.Int })
		options = append(options, fusegraph.EvalMode())
	default:
		resident, options = append(resident, r.result), append(options, fusegraph.EvalMode())
	}
	options = append(options, fusegraph.WithResident(resident...))
	if r.solver != nil && r.at.saving > 0 {
		limit, err := r.memoryLimit(options)
		if err != nil {
			return err
		}
		options = append(options, fusegraph.WithMemoryLimit(limit))
	}
	r.machine, err = fusegraph.NewMachine(r.graph, options...)
	return err
}

// memoryLimit is what the model would plan, less the share of its temporaries that is to be saved.
func (r *runner) memoryLimit(options []fusegraph.Option) (int, error) {
	unlimited, err := fusegraph.Explain(r.graph, options...)
	if err != nil {
		return 0, err
	}
	doc, err := documentOf(unlimited)
	return unlimited.PeakBytes - int(r.at.saving*float64(doc.ArenaBytes)), err
}

func (r *runner) close() error {
	if r.solver == nil {
		return r.machine.Close()
	}
	return errors.Join(r.machine.Close(), r.solver.Close())
}

// step is what is timed. A loss or the tokens reach the host in it, and the tokens are the next step's input.
func (r *runner) step() error {
	switch err := r.machine.RunAll(); {
	case err != nil:
		return err
	case r.solver != nil:
		return r.solver.Step(r.learned)
	case r.model.decodes:
		copy(intsOf(r.named["tokens"]), intsOf(r.result))
	}
	return nil
}

func intsOf(x node) []int { return x.Value().(*tensor.Dense).Ints() }

// results are the last step's loss, its tokens, or a sample of its output.
func (r *runner) results() ([]float64, error) {
	if r.solver == nil && !r.model.decodes {
		if err := r.machine.Download(r.result); err != nil {
			return nil, err
		}
	}
	value, err := gvalue.Tensor(r.result.Value())
	if err != nil {
		return nil, err
	}
	const most = 256
	picked := make([]float64, min(value.Len(), most))
	for i := range picked { // the peer picks the same
		if picked[i] = value.At(i * (value.Len() - 1) / max(len(picked)-1, 1)); math.IsNaN(picked[i]) || math.IsInf(picked[i], 0) {
			return nil, fmt.Errorf("wrong result: it holds %g", picked[i])
		}
	}
	return picked, nil
}

// firstSteps runs the steps that are checked, and records their results.
// Decoding starts each from fixed tokens, since a near tie may go either way.
func (r *runner) firstSteps(m *measurement, s size, start time.Time) error {
	var tokens []int
	if r.model.decodes {
		tokens = intsOf(r.named["tokens"])
	}
	first := slices.Clone(tokens)
	for i := range checkedSteps {
		for k := range tokens {
			tokens[k] = (first[k] + i) % s["vocabulary"]
		}
		if err := errors.Join(r.step(), r.at.synchronize()); err != nil {
			return err
		}
		if i == 0 {
			m.FirstS = time.Since(start).Seconds()
		}
		results, err := r.results()
		if err != nil {
			return err
		}
		if i == 0 || r.solver != nil || r.model.decodes {
			m.Results = append(m.Results, results...)
		}
	}
	if r.solver != nil && !r.model.drops && !(m.Results[checkedSteps-1] < m.Results[0]) {
		return fmt.Errorf("training does not lower the loss: %v", m.Results)
	}
	return nil
}

// times gives the microseconds that a step takes, on average, when steps run back to back for the budget.
func (r *runner) times(step func() error) (float64, error) {
	const warmups, fewest = 2, 3
	mean := func(steps int) (seconds float64, err error) {
		start := time.Now()
		for i := 0; i < steps && err == nil; i++ {
			err = step()
		}
		err = errors.Join(err, r.at.synchronize())
		return time.Since(start).Seconds() / float64(steps), err
	}
	seconds, err := mean(warmups)
	if err == nil {
		seconds, err = mean(max(int(r.at.budget.Seconds()/seconds), fewest))
	}
	return seconds * 1e6, err
}

// profile also times training without the solver, which a machine's profile leaves out.
func (r *runner) profile(m measurement) error {
	note := ""
	if r.solver != nil {
		alone, err := r.times(r.machine.RunAll)
		if err != nil {
			return err
		}
		note = fmt.Sprintf("RunAll alone takes %.0f µs, which leaves %.0f for the solver. The first losses are %.4f.\n", alone, m.Micros-alone, m.Results)
	}
	return writeProfile(r.machine, m, r.at.profiles, note)
}

func (s *stand) prepareReal(c realCase) *contender {
	one := &contender{measurement: measurement{Case: c.name, Title: c.title, Mode: c.model.mode, By: ours}}
	one.fail(s.fillReal(one, c))
	return one
}

func (s *stand) fillReal(one *contender, c realCase) error {
	dtype := tensor.Float32
	if c.model.double {
		dtype = tensor.Float64
	}
	r := &runner{net: newNet(dtype, false), at: s, model: c.model}
	r.result = c.model.build(r.net, c.size)
	held, start := s.memoryInUse(), time.Now()
	if err := r.open(); err != nil {
		return err
	}
	one.release, one.round = r.close, func() (float64, error) { return r.times(r.step) }
	if err := r.firstSteps(&one.measurement, c.size, start); err != nil {
		return err
	}
	one.PeakBytes = s.memoryInUse() - held
	if s.describe(&one.measurement, r.machine); s.profiles != "" {
		one.after = func() error { return r.profile(one.measurement) }
	}
	return nil
}

// disagreement is how far fusegraph's results are from a peer's, relative to their size.
func (a *architecture) disagreement(own, peer measurement) (worst float64) {
	if len(own.Results) != len(peer.Results)+len(peer.Shortfalls) {
		return 1
	}
	var output comparison
	for i, got := range own.Results {
		switch {
		case a.decodes:
			shortfall, likely := peer.Shortfalls[i][int(got)]
			if !likely {
				return 1
			}
			worst = max(worst, shortfall)
		case a.mode == train:
			worst = max(worst, math.Abs(got/peer.Results[i]-1))
		default:
			output.add(got, peer.Results[i])
		}
	}
	return max(worst, output.relative())
}

// judge fails fusegraph if it disagrees with a peer by more than rounding explains.
func (a *architecture) judge(precision fusegraph.Precision) func(own, peer *contender) {
	limit := roundingLimits[precision]
	if a.mode == train {
		limit /= 20 // a loss is a mean over many rows
	}
	return func(own, peer *contender) {
		if peer.Error = a.disagreement(own.measurement, peer.measurement); !(peer.Error <= limit) {
			own.fail(fmt.Errorf("wrong result: it differs from that of %s by %.2g", peer.By, peer.Error))
		}
	}
}
