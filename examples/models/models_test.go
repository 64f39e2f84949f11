package main

import (
	"encoding/json"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
)

// reference is what testdata/make_references.py got from transformers.
type reference struct {
	Texts, Answers []string
	Tokens         [][]int
	Places         []int
	Rows           [][]float32
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readReference(t *testing.T, name string) (r reference) {
	text, err := os.ReadFile("testdata/" + name + ".json")
	check(t, err)
	check(t, json.Unmarshal(text, &r))
	return r
}

// device is the GPU where one is required, and otherwise the best there is.
func device() fusegraph.Option {
	if os.Getenv("FUSEGRAPH_REQUIRE_GPU") == "1" {
		return fusegraph.WithDevice("cuda")
	}
	return fusegraph.WithDevice("auto")
}

// pretrainedTask returns a model from the hub, and the tokens of the texts.
func pretrainedTask(t *testing.T, name string, texts []string) (*task, [][]int) {
	if os.Getenv("FUSEGRAPH_DOWNLOAD") != "1" {
		t.Skip("set FUSEGRAPH_DOWNLOAD=1 to download " + name)
	}
	from, err := checkpoint.Open(name, io.Discard)
	check(t, err)
	job := &task{from: from, limit: 48, opts: []fusegraph.Option{device()}}
	sentences, err := job.tokenize(texts)
	check(t, err)
	return job, sentences
}

// wantFused requires that, by the end of the test, the model's graphs had the named fusions and no host op.
func wantFused(t *testing.T, from *checkpoint.Checkpoint, fusions ...string) {
	var reports strings.Builder
	from.Reports = &reports
	t.Cleanup(func() {
		text := reports.String()
		missing := slices.ContainsFunc(fusions, func(name string) bool { return !strings.Contains(text, name+": fused") })
		if missing || strings.Count(text, " 0 host ops") != strings.Count(text, "device: ") {
			t.Errorf("want %v and no host op in:\n%s", fusions, text)
		}
	})
}

// wantRows compares the first columns of got with want.
func wantRows(t *testing.T, got, want [][]float32, tolerance float64) {
	t.Helper()
	worst := 0.0
	for i, row := range want {
		for j, x := range row {
			worst = max(worst, math.Abs(float64(got[i][j]-x)))
		}
	}
	if !(worst <= tolerance) || len(got) != len(want) {
		t.Errorf("%d rows differ from the %d expected by %.2g", len(got), len(want), worst)
	}
	t.Logf("largest difference %.2g", worst)
}

func TestT5GeneratesTheSameText(t *testing.T) {
	want := readReference(t, "t5")
	job, prompts := pretrainedTask(t, "google/flan-t5-small", want.Texts)
	wantFused(t, job.from, "attention", "dual_gemm_glu")
	for i, prompt := range prompts {
		if got, err := job.answer(prompt); err != nil || got != want.Answers[i] {
			t.Errorf("got %q and the error %v, want %q", got, err, want.Answers[i])
		}
	}
}

func TestMiniLMEmbeddings(t *testing.T) {
	want := readReference(t, "minilm")
	job, sentences := pretrainedTask(t, "sentence-transformers/all-MiniLM-L6-v2", want.Texts)
	wantFused(t, job.from, "attention", "residual_dropout_bias")
	got, err := model.Embed(job.from, sentences, job.opts...)
	check(t, err)
	wantRows(t, got, want.Rows, 1e-4)
}

func TestModernBERTFillsMasks(t *testing.T) {
	want := readReference(t, "modernbert")
	job, sentences := pretrainedTask(t, "answerdotai/ModernBERT-base", want.Texts)
	wantFused(t, job.from, "attention", "dual_gemm_glu")
	logits, err := model.Predict(job.from, sentences[0], want.Places, job.opts...)
	check(t, err)
	wantRows(t, logits, want.Rows, 1e-3)
	if got, err := job.fill(sentences[0]); err != nil || got != want.Answers[0] {
		t.Errorf("got %q and the error %v, want %q", got, err, want.Answers[0])
	}
}

// The sequences are more than three windows long. However they are cut into
// chunks, each chunk must end in the logits of transformers' full forward pass.
func TestGemmaMatchesWithAndWithoutItsCache(t *testing.T) {
	want := readReference(t, "gemma")
	from, err := checkpoint.Open(smallGemma(t), io.Discard)
	check(t, err)
	wantFused(t, from, "attention", "dual_gemm_glu")
	length := len(want.Tokens[0])
	for precision, tolerance := range map[fusegraph.Precision]float64{fusegraph.Native: 1e-4, fusegraph.FP16: 5e-2} {
		g, err := model.NewGemma(from, 2, length, device(), fusegraph.WithPrecision(precision))
		check(t, err)
		ones := slices.Repeat([]int{1}, length)
		for _, chunks := range [][]int{{length}, ones, append([]int{9}, ones[9:]...), {1, 9, 9, 1}} {
			g.Restart()
			var got, expected [][]float32
			for at := 0; len(chunks) > 0; chunks = chunks[1:] {
				end := at + chunks[0]
				logits, err := g.Feed(slices.Concat(want.Tokens[0][at:end], want.Tokens[1][at:end]))
				check(t, err)
				got, expected, at = append(got, logits...), append(expected, want.Rows[end-1], want.Rows[length+end-1]), end
			}
			wantRows(t, got, expected, tolerance)
		}
		if _, err := g.Feed([]int{1, 1}); err == nil {
			t.Error("a token past the cache's length was taken")
		}
		check(t, g.Close())
	}
}
