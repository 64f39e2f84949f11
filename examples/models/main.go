// Models runs a pretrained transformer, built as a Gorgonia graph, on some text:
//
//	models -model google/flan-t5-small 'Translate to German: The house is small.'
//	models -model sentence-transformers/all-MiniLM-L6-v2 'A cat sleeps.' 'A kitten naps.'
//	models -model answerdotai/ModernBERT-base 'Paris is the [MASK] of France.'
//	models -model ./gemma-2-2b 'Once upon a time'
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
)

func main() {
	name := flag.String("model", "google/flan-t5-small", "a folder, or a Hugging Face name with an optional @revision")
	device := flag.String("device", "auto", "auto, cpu, cuda or cuda:N")
	bf16 := flag.Bool("bf16", false, "compute in bfloat16")
	fp8 := flag.Bool("fp8", false, "give every matmul and attention FP8 operands")
	limit := flag.Int("tokens", 64, "the most tokens to generate")
	report := flag.Bool("report", false, "print what fused in each graph")
	flag.Parse()
	log.SetFlags(0)
	opts := []fusegraph.Option{fusegraph.WithDevice(*device)}
	switch {
	case *bf16 && *fp8:
		log.Fatal("give -bf16 or -fp8, not both")
	case *bf16:
		opts = append(opts, fusegraph.WithPrecision(fusegraph.BF16))
	case *fp8:
		opts = append(opts, fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8())
	}
	lines, err := run(*name, flag.Args(), *limit, *report, opts...)
	if err != nil {
		log.Fatal(err)
	}
	for _, line := range lines {
		if _, err := fmt.Println(line); err != nil {
			log.Fatal(err)
		}
	}
}

// run returns one line for each text.
func run(name string, texts []string, limit int, report bool, opts ...fusegraph.Option) ([]string, error) {
	if len(texts) == 0 {
		return nil, errors.New("give one or more texts after the flags")
	}
	from, err := checkpoint.Open(name, os.Stderr)
	if err != nil {
		return nil, err
	}
	if report {
		from.Reports = os.Stderr
	}
	t := &task{from: from, limit: limit, opts: opts}
	each, ok := map[string]func([]int) (string, error){"t5": t.answer, "modernbert": t.fill, "gemma2": t.proceed, "bert": nil}[from.Type]
	if !ok {
		return nil, from.Invalid("config.json", fmt.Sprintf("its model_type is %q; want t5, bert, modernbert or gemma2", from.Type))
	}
	sentences, err := t.tokenize(texts)
	if err != nil {
		return nil, err
	}
	if each == nil {
		return t.compare(texts, sentences)
	}
	lines := make([]string, len(texts))
	for i, tokens := range sentences {
		if lines[i], err = each(tokens); err != nil {
			return nil, fmt.Errorf("text %d: %w", i+1, err)
		}
	}
	return lines, nil
}
