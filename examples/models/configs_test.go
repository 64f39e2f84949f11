package main

import (
	"encoding/json"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// smallModel is a case of testdata/make_configs.py, which draws the same weights.
type smallModel struct {
	Files  map[string]json.RawMessage
	Shapes shapes
	Tokens [][]int
	Rows   [][]float32
	Answer []int
}

func smallModels(t *testing.T) map[string]smallModel {
	all, err := settings.Decode[map[string]smallModel]("testdata/configs.json")
	check(t, err)
	return all
}

func (m smallModel) open(t *testing.T) *checkpoint.Checkpoint {
	dir, folders := t.TempDir(), map[string]shapes{}
	for name, text := range m.Files {
		check(t, os.MkdirAll(filepath.Join(dir, path.Dir(name)), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, name), text, 0o600))
		folders[path.Dir(name)] = shapes{}
	}
	for name, shape := range m.Shapes {
		folders[path.Dir(name)][path.Base(name)] = shape
	}
	for folder, s := range folders {
		draw := draws()
		written := writeModel(t, nil, s, safetensors.F32, func(string) float32 { return draw() })
		check(t, os.Rename(filepath.Join(written, "model.safetensors"), filepath.Join(dir, folder, "model.safetensors")))
	}
	from, err := checkpoint.Open(dir, io.Discard)
	check(t, err)
	return from
}

func (m smallModel) run(t *testing.T) (rows [][]float32, answer []int, err error) {
	switch from, tokens := m.open(t), m.Tokens[0]; from.Type {
	case "bert":
		rows, err = model.Embed(from, m.Tokens, onCPU)
	case "modernbert":
		rows, err = model.Predict(from, tokens, []int{len(tokens) - 1}, onCPU)
	case "t5":
		answer, err = model.Answer(from, tokens, 12, onCPU)
	default:
		var g *model.Gemma
		if g, err = model.NewGemma(from, 1, len(tokens), onCPU); err == nil {
			defer g.Close()
			_, err = g.Feed(tokens[:len(tokens)-1])
			check(t, err)
			rows, err = g.Feed(tokens[len(tokens)-1:])
		}
	}
	return rows, answer, err
}

// with returns the model with more keys at the end of one of its files, or with another list in it.
func (m smallModel) with(file, keys string) smallModel {
	m.Files = maps.Clone(m.Files)
	if old := m.Files[file]; keys[0] == '[' {
		m.Files[file] = []byte(keys)
	} else if old == nil {
		m.Files[file] = []byte("{" + keys + "}")
	} else {
		m.Files[file] = []byte(string(old[:len(old)-1]) + "," + keys + "}")
	}
	return m
}

func TestConfigsGiveTransformersValues(t *testing.T) {
	all := smallModels(t)
	early := all["bert"].with("config.json", `"architectures": ["BertForMaskedLM"]`)
	early.Shapes = shapes{}
	for name, shape := range all["bert"].Shapes {
		early.Shapes["bert."+strings.NewReplacer("LayerNorm.weight", "LayerNorm.gamma", "LayerNorm.bias", "LayerNorm.beta").Replace(name)] = shape
	}
	all["bert with the names of bert-base-uncased"] = early
	for name, m := range all {
		t.Run(name, func(t *testing.T) {
			rows, answer, err := m.run(t)
			check(t, err)
			if wantRows(t, rows, m.Rows, 1e-4); !slices.Equal(answer, m.Answer) {
				t.Errorf("got the tokens %v, want %v", answer, m.Answer)
			}
		})
	}
}

func TestKeysAreRefusedByName(t *testing.T) {
	const config, module = "config.json", `{"type": "sentence_transformers.models.`
	all := smallModels(t)
	for _, c := range []struct{ model, file, keys, want string }{
		{"bert", config, `"novel": 1`, "config.json: novel is 1"},
		{"bert", config, `"position_embedding_type": "relative_key"`, "position_embedding_type"},
		{"bert", config, `"hidden_act": "mish"`, `hidden_act is "mish"`},
		{"bert", config, `"is_decoder": "yes"`, "is_decoder"},
		{"bert", config, `"pruned_heads": {"0": [1]}`, "pruned_heads.0"},
		{"bert", config, `"architectures": ["BertForSequenceClassification"]`, "BertForSequenceClassification"},
		{"bert", "modules.json", `[` + module + `Transformer"}, ` + module + `CNN"}]`, "models.CNN"},
		{"bert dense", "1_Pooling/config.json", `"pooling_mode": "median"`, `pooling_mode is "median"`},
		{"bert dense", "2_Dense/config.json", `"use_residual": true`, "use_residual"},
		{"bert dense", "sentence_bert_config.json", `"max_seq_length": 8`, "text 1: the input has 12 tokens, and the model's max_seq_length is 8"},
		{"bert dense", "config_sentence_transformers.json", `"truncate_dim": 4`, "truncate_dim"},
		{"modernbert untied", config, `"layer_types": ["full_attention", "chunked_attention"]`, "layer_types"},
		{"modernbert untied", config, `"rope_parameters": {"rope_theta": 5}`, "rope_parameters.rope_theta"},
		{"modernbert biases", config, `"tie_word_embeddings": false`, "decoder.weight"},
		{"gemma untied", config, `"rope_scaling": {"rope_type": "longrope"}`, `rope_scaling.rope_type is "longrope"`},
		{"gemma untied", config, `"rope_parameters": {"partial_rotary_factor": 0.5}`, "partial_rotary_factor"},
		{"gemma untied", config, `"use_bidirectional_attention": true`, "use_bidirectional_attention"},
		{"gemma untied", config, `"quantization_config": {"bits": 4}`, "quantization_config"},
		{"flan", config, `"num_beams": 4`, "num_beams is 4"},
		{"flan", "generation_config.json", `"suppress_tokens": [3]`, "generation_config.json: suppress_tokens"},
	} {
		if _, _, err := all[c.model].with(c.file, c.keys).run(t); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with %s gives the error %v, want one with %s", c.model, c.keys, err, c.want)
		}
	}
}

func TestGemmaEndsAtTheConfigsTokens(t *testing.T) {
	m := smallModels(t)["gemma untied"].with("config.json", `"eos_token_id": 5`)
	for ends, m := range map[[2]int]smallModel{{5, 5}: m, {2, 7}: m.with("generation_config.json", `"eos_token_id": [2, 7]`)} {
		g, err := model.NewGemma(m.open(t), 1, 4, onCPU)
		check(t, err)
		for token := range 12 {
			if g.Ends(token) != slices.Contains(ends[:], token) {
				t.Errorf("with the ends %v, Ends(%d) is %v", ends, token, g.Ends(token))
			}
		}
		check(t, g.Close())
	}
}

func TestTheDefaultPromptStartsEachText(t *testing.T) {
	m := smallModels(t)["bert dense"].with("config_sentence_transformers.json", `"prompts": {"query": "paris "}, "default_prompt_name": "query"`)
	var err error
	m.Files["tokenizer.json"], err = os.ReadFile("internal/tokenizer/testdata/wordpiece.json")
	check(t, err)
	job := &task{from: m.open(t)}
	got, err := job.tokenize([]string{"is"})
	check(t, err)
	if text := job.text(got[0]); text != "paris is" {
		t.Errorf("the model gets %q", text)
	}
}
