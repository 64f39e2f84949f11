package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
	"github.com/fusegraph/fusegraph/examples/models/internal/tokenizer"
)

// task joins a model to its tokenizer.
type task struct {
	from  *checkpoint.Checkpoint
	words *tokenizer.Tokenizer
	limit int
	opts  []fusegraph.Option
}

// tokenize loads the tokenizer, and applies it.
func (t *task) tokenize(texts []string) (sentences [][]int, err error) {
	file, err := t.from.Settings("tokenizer.json")
	if err != nil {
		return nil, err
	}
	config, err := t.from.Optional("tokenizer_config.json")
	if err != nil {
		return nil, err
	}
	modules := &model.Modules{}
	if t.from.Type == "bert" {
		if modules, err = model.ReadModules(t.from); err != nil {
			return nil, err
		}
	}
	if t.words, err = tokenizer.New(file, config, modules.Lowercase); err != nil {
		return nil, err
	}
	for i, text := range texts {
		tokens, err := t.words.Encode(modules.Prompt + text)
		if err != nil {
			return nil, fmt.Errorf("text %d: %w", i+1, err)
		}
		sentences = append(sentences, tokens)
	}
	return sentences, nil
}

func (t *task) text(tokens []int) string { return strings.TrimSpace(t.words.Decode(tokens)) }

func (t *task) answer(prompt []int) (string, error) {
	tokens, err := model.Answer(t.from, prompt, t.limit, t.opts...)
	return t.text(tokens), err
}

// compare gives each text's cosine with the first.
func (t *task) compare(texts []string, sentences [][]int) (lines []string, err error) {
	embeddings, err := model.Embed(t.from, sentences, t.opts...)
	for i, e := range embeddings {
		cosine := dot(e, embeddings[0]) / math.Sqrt(dot(e, e)*dot(embeddings[0], embeddings[0]))
		lines = append(lines, fmt.Sprintf("%6.3f  %s", cosine, texts[i]))
	}
	return lines, err
}

func dot(x, y []float32) (sum float64) {
	for i := range x {
		sum += float64(x[i]) * float64(y[i])
	}
	return sum
}

// fill replaces each [MASK] by the likeliest token.
func (t *task) fill(tokens []int) (string, error) {
	mask, ok := t.words.ID("[MASK]")
	var places []int
	for i, token := range tokens {
		if ok && token == mask {
			places = append(places, i)
		}
	}
	if places == nil {
		return "", errors.New("it has no [MASK] to fill")
	}
	logits, err := model.Predict(t.from, tokens, places, t.opts...)
	for i, row := range logits {
		tokens[places[i]] = model.Likeliest(row)
	}
	return t.text(tokens), err
}

// proceed continues a text greedily.
func (t *task) proceed(tokens []int) (text string, err error) {
	g, err := model.NewGemma(t.from, 1, len(tokens)+t.limit, t.opts...)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	fresh := slices.Clone(tokens)
	for range t.limit {
		logits, err := g.Feed(fresh)
		if err != nil {
			return "", err
		}
		if fresh = []int{model.Likeliest(logits[0])}; g.Ends(fresh[0]) {
			break
		}
		tokens = append(tokens, fresh...)
	}
	return t.text(tokens), nil
}
