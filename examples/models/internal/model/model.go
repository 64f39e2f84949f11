// Package model builds pretrained transformers as Gorgonia graphs. Each takes and gives token numbers.
package model

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

// inertKeys change no value of any of the models at inference. The element type is the caller's choice.
const inertKeys = `model_type transformers_version _name_or_path name_or_path _commit_hash dtype torch_dtype unsloth_version
	_attn_implementation _attn_implementation_autoset attn_implementation reference_compile torchscript use_bfloat16 tf_legacy_loss
	use_cache cache_implementation output_past output_attentions output_hidden_states return_dict chunk_size_feed_forward
	gradient_checkpointing initializer_range initializer_factor classifier_dropout attention_dropout
	id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params tokenizer_class
	pad_token_id bos_token_id sep_token_id cls_token_id mask_token_id`

// readConfig opens config.json, which must be that of one of the architectures, and reads the keys that all models share.
func readConfig(from *checkpoint.Checkpoint, architectures ...string) (*settings.Object, error) {
	o, err := from.Settings("config.json")
	if err != nil {
		return nil, err
	}
	o.Ignore(inertKeys)
	for _, name := range settings.List[string](o, "architectures") {
		if !slices.Contains(architectures, name) {
			o.Refuse("architectures", fmt.Sprint("what is implemented is ", architectures))
		}
	}
	settings.OneOf(o, "add_cross_attention", false)
	settings.OneOf(o, "tie_encoder_decoder", false)
	o.Child("pruned_heads")
	return o, nil
}

// sizes are the config's keys that BERT, ModernBERT and Gemma name alike.
type sizes struct{ vocabulary, width, hidden, layers, heads, positions int }

func readSizes(o *settings.Object, absent sizes) sizes {
	s := sizes{
		settings.Positive(o, "vocab_size", absent.vocabulary), settings.Positive(o, "hidden_size", absent.width),
		settings.Positive(o, "intermediate_size", absent.hidden), settings.Positive(o, "num_hidden_layers", absent.layers),
		settings.Positive(o, "num_attention_heads", absent.heads), settings.Positive(o, "max_position_embeddings", absent.positions),
	}
	if s.width%s.heads != 0 {
		o.Refuse("num_attention_heads", "it must divide hidden_size")
	}
	settings.OneOf(o, "is_encoder_decoder", false)
	return s
}

// fits checks the length of a sequence.
func (s sizes) fits(length int) error {
	switch {
	case length < 1:
		return errors.New("the input has no tokens")
	case length > s.positions:
		return fmt.Errorf("the input has %d tokens, and the model takes at most %d", length, s.positions)
	}
	return nil
}

// readSliding returns whether a layer's attention has a window: as layer_types says, or else as the pattern does.
func readSliding(o *settings.Object, layers int, pattern func(layer int) bool) func(layer int) bool {
	const key, sliding, full = "layer_types", "sliding_attention", "full_attention"
	types := settings.Get[[]string](o, key, nil)
	if types == nil {
		return pattern
	}
	if len(types) != layers || slices.ContainsFunc(types, func(t string) bool { return t != sliding && t != full }) {
		o.Refuse(key, fmt.Sprintf("want %s or %s for each of %d layers", sliding, full, layers))
	}
	return func(layer int) bool { return types[layer] == sliding }
}

type activation func(*G.Node) (*G.Node, error)

var activations = map[string]activation{
	"gelu": nn.GELUErf, "gelu_new": nn.GELU, "gelu_pytorch_tanh": nn.GELU, "relu": G.Rectify, "silu": nn.SiLU, "swish": nn.SiLU,
}

func activationNamed(o *settings.Object, key, name string) activation {
	if activations[name] == nil {
		o.Refuse(key, fmt.Sprint("the activations that are implemented are ", slices.Sorted(maps.Keys(activations))))
	}
	return activations[name]
}

func readActivation(o *settings.Object, key, absent string) activation {
	return activationNamed(o, key, settings.Get(o, key, absent))
}

// Likeliest returns the index of the largest logit.
func Likeliest(logits []float32) int { return max(0, slices.Index(logits, slices.Max(logits))) }
