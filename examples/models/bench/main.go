// Bench times the prefill and decode of a Gemma 2 in BF16, by the wall clock and
// up to logits on the host. compare.py runs it beside transformers.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"io"
	"log"
	"os"
	"slices"
	"time"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
)

// job comes as JSON on standard input.
type job struct {
	Prompt, Following []int
	Rounds            int
}

// result has median times, and the logits after the last token.
type result struct {
	PrefillMicros, DecodeMicros float64
	Logits                      []float32
}

func main() {
	dir := flag.String("model", "", "the model's folder")
	device := flag.String("device", "cuda", "cpu or cuda")
	flag.Parse()
	log.SetFlags(0)
	var j job
	if err := json.NewDecoder(os.Stdin).Decode(&j); err != nil || j.Rounds < 1 || len(j.Following) == 0 {
		log.Fatal("want a job on standard input: run this through compare.py")
	}
	r, err := measure(*dir, j, fusegraph.WithDevice(*device), fusegraph.WithPrecision(fusegraph.BF16))
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(r)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func measure(dir string, j job, opts ...fusegraph.Option) (r result, err error) {
	from, err := checkpoint.Open(dir, io.Discard)
	if err != nil {
		return r, err
	}
	g, err := model.NewGemma(from, 1, len(j.Prompt)+len(j.Following), opts...)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	var prefill, decode []float64
	feed := func(times *[]float64, tokens ...int) {
		start := time.Now()
		logits, failure := g.Feed(tokens)
		*times = append(*times, time.Since(start).Seconds()*1e6)
		if err = errors.Join(err, failure); err == nil {
			r.Logits = logits[0]
		}
	}
	for round := 0; round < j.Rounds && err == nil; round++ {
		g.Restart()
		feed(&prefill, j.Prompt...)
		for _, token := range j.Following {
			feed(&decode, token)
		}
	}
	r.PrefillMicros, r.DecodeMicros = median(prefill), median(decode)
	return r, err
}

func median(times []float64) float64 {
	slices.Sort(times)
	return times[len(times)/2]
}
