// Charlm trains a small character-level transformer on generated sentences, with
// its weights, gradients and Adam's moments on the device, and then lets it
// finish a sentence.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

func main() {
	steps := flag.Int("steps", 1500, "training steps")
	device := flag.String("device", "auto", "auto, cpu, cuda or cuda:N")
	bf16 := flag.Bool("bf16", false, "train in bfloat16")
	fp8 := flag.Bool("fp8", false, "train with FP8 operands, though so small a model is faster without")
	flag.Parse()
	log.SetFlags(0)
	opts := []fusegraph.Option{fusegraph.WithDevice(*device), fusegraph.WithSeed(1)}
	switch {
	case *bf16 && *fp8:
		log.Fatal("give -bf16 or -fp8, not both")
	case *bf16:
		opts = append(opts, fusegraph.WithPrecision(fusegraph.BF16))
	case *fp8:
		opts = append(opts, fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8())
	}
	if _, err := train(os.Stdout, *steps, opts...); err != nil {
		log.Fatal(err)
	}
}

// train returns the loss on text that the model has not seen, in nats a character.
func train(out io.Writer, steps int, opts ...fusegraph.Option) (loss float32, err error) {
	r := rand.New(rand.NewPCG(1, 1))
	m, err := newModel(r)
	if err != nil {
		return 0, err
	}
	opts = append(opts, fusegraph.WithResident(m.weights...))
	trainer, err := fusegraph.NewMachine(m.g, opts...)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, trainer.Close()) }()
	log := log.New(out, "", 0)
	log.Print(trainer.Report())

	text, solver := corpus(r, 1<<16), fusegraph.NewAdamSolver()
	for step := range steps {
		m.draw(text)
		if err := trainer.RunAll(); err != nil {
			return 0, err
		}
		solver.Set(G.WithLearnRate(0.01 * (1 - float64(step)/float64(steps))))
		if err := solver.Step(G.NodesToValueGrads(m.weights)); err != nil {
			return 0, err
		}
		if step%100 == 0 {
			log.Printf("step %4d  loss %.3f", step, m.loss.Value())
		}
	}

	// A second machine on the same graph reads the trained weights where they are.
	eval, err := fusegraph.NewMachine(m.g, append(opts, fusegraph.EvalMode(), fusegraph.WithOutputs(m.logProbs))...)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, eval.Close()) }()
	const batches = 32
	unseen := corpus(r, 1<<15)
	for range batches {
		m.draw(unseen)
		if err := eval.RunAll(); err != nil {
			return 0, err
		}
		loss += m.loss.Value().Data().(float32) / batches
	}
	sentence, err := m.complete(eval, "the yak met the bee. ")
	log.Printf("held-out loss %.4f\n%s", loss, sentence)
	return loss, err
}

// complete appends the likeliest characters to a prompt, up to the next full stop.
func (m *model) complete(eval G.VM, text string) (string, error) {
	for prompt := len(text); len(text) < length && (len(text) == prompt || text[len(text)-1] != '.'); {
		for i := range len(text) {
			m.tokens[i] = token(text[i])
		}
		if err := eval.RunAll(); err != nil {
			return "", fmt.Errorf("completing %q: %w", text, err)
		}
		next := m.logProbs.Value().Data().([]float32)[(len(text)-1)*vocabulary:][:vocabulary]
		text += string(alphabet[slices.Index(next, slices.Max(next))])
	}
	return text, nil
}
