package main

import (
	"flag"
	"go/build"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
)

var costs = flag.Bool("costs", false, "measure what each precision costs in accuracy, which takes many minutes on a CPU")

// precisions lists what is compared. The first is the reference.
var precisions = []struct {
	name string
	opts []fusegraph.Option
}{
	{"Native", nil},
	{"BF16", []fusegraph.Option{fusegraph.WithPrecision(fusegraph.BF16)}},
	{"FP8", []fusegraph.Option{fusegraph.WithPrecision(fusegraph.FP8)}},
	{"FP8, forced", []fusegraph.Option{fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8()}},
	{"MXFP8, forced", []fusegraph.Option{fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8(), fusegraph.WithScaling(fusegraph.MXFP8)}},
}

// opticks returns the first n sentences of plain words, 16 to 40 of them, in Newton's Opticks, which comes with Go.
func opticks(t *testing.T, n int) (sentences []string) {
	if !*costs {
		t.Skip("pass -costs to measure this")
	}
	text, err := os.ReadFile(filepath.Join(build.Default.GOROOT, "src", "testdata", "Isaac.Newton-Opticks.txt"))
	if err != nil {
		t.Skip(err)
	}
	plain := regexp.MustCompile(`^[A-Z][a-z]+(,? [A-Za-z][a-z]*){15,39}$`)
	for s := range strings.SplitSeq(strings.Join(strings.Fields(string(text)), " "), ". ") {
		if plain.MatchString(s) && len(sentences) < n {
			sentences = append(sentences, s+".")
		}
	}
	if len(sentences) < n {
		t.Fatalf("want %d sentences, found %d", n, len(sentences))
	}
	return sentences
}

// nearest returns the index of the row that is most like row i.
func nearest(rows [][]float32, i int) int {
	scores := make([]float32, len(rows))
	for j := range rows {
		scores[j] = float32(dot(rows[i], rows[j]))
	}
	scores[i] = -1
	return model.Likeliest(scores)
}

func TestCostOfPrecisionOnMiniLM(t *testing.T) {
	job, sentences := pretrainedTask(t, "sentence-transformers/all-MiniLM-L6-v2", opticks(t, 200))
	var want [][]float32
	for _, p := range precisions {
		got, err := model.Embed(job.from, sentences, append(p.opts, device())...)
		check(t, err)
		if want == nil {
			want = got
		}
		mean, least, same := 0.0, 1.0, 0
		for i := range got {
			cosine := dot(got[i], want[i])
			if mean, least = mean+cosine/float64(len(got)), min(least, cosine); nearest(got, i) == nearest(want, i) {
				same++
			}
		}
		if t.Logf("%-14s cosine with Native: mean %.4f, least %.4f; same nearest sentence: %d of %d", p.name, mean, least, same, len(got)); !(mean > 0.98) {
			t.Errorf("%s has lost the embeddings", p.name)
		}
	}
}

func TestCostOfPrecisionOnModernBERT(t *testing.T) {
	job, texts := pretrainedTask(t, "answerdotai/ModernBERT-base", []string{strings.Join(opticks(t, 96), " ")})
	truth := texts[0]
	mask, _ := job.words.ID("[MASK]")
	tokens, places := slices.Clone(truth), []int(nil)
	for i := 3; i < len(tokens)-1; i += 7 {
		tokens[i], places = mask, append(places, i)
	}
	var want float64
	for _, p := range precisions {
		logits, err := model.Predict(job.from, tokens, places, append(p.opts, device())...)
		check(t, err)
		loss, right := 0.0, 0
		for i, row := range logits {
			sum := 0.0
			for _, x := range row {
				sum += math.Exp(float64(x - row[truth[places[i]]]))
			}
			if loss += math.Log(sum) / float64(len(places)); model.Likeliest(row) == truth[places[i]] {
				right++
			}
		}
		if want == 0 {
			want = loss
		}
		if t.Logf("%-14s %d tokens; loss %.3f nats; %d of %d masks right", p.name, len(tokens), loss, right, len(places)); !(loss < 1.1*want) {
			t.Errorf("%s has lost the predictions", p.name)
		}
	}
}

func TestCostOfPrecisionOnT5(t *testing.T) {
	var prompts []string
	for _, s := range opticks(t, 24) {
		prompts = append(prompts, "Translate English to German: "+s)
	}
	job, tokens := pretrainedTask(t, "google/flan-t5-small", prompts)
	const length = 8
	want := make([][]int, len(tokens))
	for _, p := range precisions {
		agreed, compared := 0, 0
		for i, prompt := range tokens {
			got, err := model.Answer(job.from, prompt, length, append(p.opts, device())...)
			check(t, err)
			if want[i] == nil {
				want[i] = got
			}
			for j := range min(len(got), len(want[i])) {
				if compared++; got[j] != want[i][j] { // after which the two have different contexts
					break
				}
				agreed++
			}
		}
		if t.Logf("%-14s picks Native's next token %d times of %d", p.name, agreed, compared); agreed < compared*3/4 {
			t.Errorf("%s has lost the translations", p.name)
		}
	}
}
