// Command refit fits the constants of the cost models in package arch to a card. It times
// every candidate of some sample steps, and prints the constants that explain the times best.
//
//	go run ./backend/cuda/internal/testkit/refit times.json
//
// If the file exists its times are used, and no GPU is needed.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"regexp"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
)

// timings is what the file holds.
type timings struct {
	Card, Arch       string
	SMs, SharedBytes int
	Seconds          map[string]map[string]float64 // by sample, and then by candidate
}

func main() {
	only := flag.String("samples", "", "a `regexp` over the names of the samples to time")
	flag.Parse()
	log.SetFlags(0)
	filter, err := regexp.Compile(*only)
	if err == nil && flag.NArg() != 1 {
		err = errors.New("name one file, to read the times from or to write them to")
	}
	if err == nil {
		err = run(flag.Arg(0), filter, os.Stdout)
	}
	if err != nil {
		log.Fatal("refit: ", err)
	}
}

func run(path string, only *regexp.Regexp, out io.Writer) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if text, err = measure(only); err == nil {
			err = os.WriteFile(path, text, 0o666)
		}
	}
	if err != nil {
		return err
	}
	var times timings
	if err := json.Unmarshal(text, &times); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	gpu, err := arch.Named(times.Arch)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	gpu.SMs, gpu.SharedBytes = times.SMs, times.SharedBytes
	for _, m := range models() {
		if _, err := fmt.Fprintf(out, "%s on %s: %s\n", m.name, times.Card, refit(m, gpu, times.Seconds)); err != nil {
			return err
		}
	}
	return nil
}

// measure returns the timings of the first card, as JSON.
func measure(only *regexp.Regexp) ([]byte, error) {
	card, err := launch.Open(0)
	if err != nil {
		return nil, err
	}
	times := timings{card.Name, card.Arch.Name, card.Arch.SMs, card.Arch.SharedBytes, map[string]map[string]float64{}}
	for _, m := range models() {
		for _, s := range m.samples {
			choices := estimated(s, card.Arch)
			if len(choices) == 0 || !only.MatchString(s.name) {
				continue
			}
			log.Print(s.name)
			durations, err := tune.Time(card, s.work, choices, log.Printf)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", s.name, err)
			}
			times.Seconds[s.name] = map[string]float64{}
			for i, d := range durations {
				if d > 0 {
					times.Seconds[s.name][choices[i].String()] = d.Seconds()
				}
			}
		}
	}
	return json.MarshalIndent(times, "", "\t")
}

// estimated lists the candidates that have an estimate, and are worth timing.
func estimated(s sample, gpu arch.Arch) (choices []kernels.Choice) {
	all, _ := kernels.Choices(s.work, gpu) // a sample that the card cannot run has none
	for _, c := range all {
		if c.Cycles > 0 && !c.Untimed {
			choices = append(choices, c)
		}
	}
	return choices
}
