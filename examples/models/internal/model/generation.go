package model

import (
	"cmp"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// Decoding is greedy, for as many tokens as the caller says. So the keys of sampling, beams and length have no say.
const unusedGenerationKeys = `do_sample temperature top_k top_p min_p typical_p epsilon_cutoff eta_cutoff
	length_penalty early_stopping num_beam_groups diversity_penalty max_length max_new_tokens
	output_scores return_dict_in_generate remove_invalid_values _from_model_config`

// generation holds the tokens that start and end an answer.
type generation struct {
	start int
	ends  []int
}

// readGeneration reads the last keys of config.json, and then generation_config.json, which overrules it.
func readGeneration(from *checkpoint.Checkpoint, config *settings.Object) (generation, error) {
	file, err := from.Optional("generation_config.json")
	if err != nil {
		return generation{}, err
	}
	file.Ignore(inertKeys)
	g := generation{ends: []int{1}}
	for _, o := range []*settings.Object{config, file} {
		o.Ignore(unusedGenerationKeys)
		for key, neutral := range map[string]float64{
			"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "encoder_repetition_penalty": 1,
			"min_length": 0, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
		} {
			settings.OneOf(o, key, neutral)
		}
		g = generation{settings.Get(o, "decoder_start_token_id", g.start), settings.List(o, "eos_token_id", g.ends...)}
		if o.Null("eos_token_id") && o == config {
			g.ends = nil
		}
	}
	return g, cmp.Or(config.Err(), file.Err())
}

// ignoreGeneration is for models that generate nothing. Older configs list all these keys.
func ignoreGeneration(config *settings.Object) {
	config.Ignore(unusedGenerationKeys + ` eos_token_id eos_token_ids decoder_start_token_id num_beams num_return_sequences
		repetition_penalty encoder_repetition_penalty min_length no_repeat_ngram_size encoder_no_repeat_ngram_size`)
}
