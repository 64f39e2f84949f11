package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/sugarme/tokenizer"
	"github.com/sugarme/tokenizer/pretrained"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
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
	path, err := t.from.Path("tokenizer.json")
	if err != nil {
		return nil, err
	}
	defer func() {
		if r := recover(); r != nil { // the library panics on files and text that it does not understand
			err = fmt.Errorf("%v", r)
		}
		if err != nil {
			err = fmt.Errorf("%s: %w", path, err)
		}
	}()
	if t.words, err = pretrained.FromFile(path); err != nil {
		return nil, err
	}
	t.words.WithPadding(nil)
	t.words.WithTruncation(nil)
	for _, text := range texts {
		tokens, err := t.encode(text)
		if err != nil {
			return nil, err
		}
		sentences = append(sentences, tokens)
	}
	return sentences, nil
}

var maskText = regexp.MustCompile(`\s*\[MASK\]`)

// encode handles each [MASK] itself, since the library drops them. A model that
// has that token starts and ends each text with one special token.
func (t *task) encode(text string) (tokens []int, err error) {
	mask, masks := t.words.TokenToId("[MASK]")
	pieces := []string{text}
	if masks {
		pieces = maskText.Split(text, -1)
	}
	for i, piece := range pieces {
		encoding, err := t.words.EncodeSingle(piece, true)
		if err != nil {
			return nil, err
		}
		if i > 0 {
			tokens, encoding.Ids[0] = tokens[:len(tokens)-1], mask
		}
		tokens = append(tokens, encoding.Ids...)
	}
	return tokens, nil
}

func (t *task) text(tokens []int) string { return strings.TrimSpace(t.words.Decode(tokens, true)) }

func (t *task) answer(prompt []int) (string, error) {
	tokens, err := model.Answer(t.from, prompt, t.limit, t.opts...)
	return t.text(tokens), err
}

// compare gives each text's cosine with the first.
func (t *task) compare(texts []string, sentences [][]int) (lines []string, err error) {
	embeddings, err := model.Embed(t.from, sentences, t.opts...)
	for i, e := range embeddings {
		var cosine float32
		for j, x := range e {
			cosine += x * embeddings[0][j]
		}
		lines = append(lines, fmt.Sprintf("%6.3f  %s", cosine, texts[i]))
	}
	return lines, err
}

// fill replaces each [MASK] by the likeliest token.
func (t *task) fill(tokens []int) (string, error) {
	mask, _ := t.words.TokenToId("[MASK]")
	var places []int
	for i, token := range tokens {
		if token == mask {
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
	end, hasEnd := t.words.TokenToId("<eos>")
	fresh := slices.Clone(tokens)
	for range t.limit {
		logits, err := g.Feed(fresh)
		if err != nil {
			return "", err
		}
		if fresh = []int{model.Likeliest(logits[0])}; hasEnd && fresh[0] == end {
			break
		}
		tokens = append(tokens, fresh...)
	}
	return t.text(tokens), nil
}
