// Package model builds pretrained transformers as Gorgonia graphs. Each takes and gives token numbers.
package model

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
)

// sizes are the config's fields that BERT, ModernBERT and Gemma name alike.
type sizes struct {
	Vocabulary int `json:"vocab_size"`
	Width      int `json:"hidden_size"`
	Hidden     int `json:"intermediate_size"`
	Layers     int `json:"num_hidden_layers"`
	Heads      int `json:"num_attention_heads"`
	Positions  int `json:"max_position_embeddings"`
}

func (s sizes) check(from *checkpoint.Checkpoint) error {
	if min(s.Vocabulary, s.Width, s.Hidden, s.Layers, s.Heads, s.Positions) < 1 {
		return from.Invalid(fmt.Sprintf("a size is missing or not positive: %+v", s))
	}
	return nil
}

// fits checks the length of a sequence.
func (s sizes) fits(length int) error {
	switch {
	case length < 1:
		return errors.New("the input has no tokens")
	case length > s.Positions:
		return fmt.Errorf("the input has %d tokens, and the model takes at most %d", length, s.Positions)
	}
	return nil
}

// Likeliest returns the index of the largest logit.
func Likeliest(logits []float32) int { return max(0, slices.Index(logits, slices.Max(logits))) }
