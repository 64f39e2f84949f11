package model

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// Modules is what sentence-transformers does around a transformer.
type Modules struct {
	// Prompt goes before each text.
	Prompt string
	// Lowercase asks the tokenizer to lower each text's case.
	Lowercase bool

	longest  int // in tokens
	limitKey string
	pooling  []string
	steps    []func([]float64) ([]float64, error)
}

// ReadModules reads modules.json, and the files that it names. A model without one takes the mean, scaled to length 1.
func ReadModules(from *checkpoint.Checkpoint) (*Modules, error) {
	const file = "modules.json"
	list, err := checkpoint.Decode[[]struct{ Type, Path string }](from, file)
	m := &Modules{longest: math.MaxInt}
	if errors.Is(err, fs.ErrNotExist) {
		m.pooling, m.steps = []string{"mean"}, append(m.steps, normalize)
		return m, nil
	} else if err != nil {
		return nil, err
	}
	const want = "what is implemented is a Transformer in the model's own folder, then Pooling, then any of Dense and Normalize"
	if len(list) < 2 {
		return nil, from.Invalid(file, want)
	}
	for i, module := range list {
		kind := ""
		if strings.HasPrefix(module.Type, "sentence_transformers.") {
			kind = path.Ext(module.Type)
		}
		switch {
		case i == 0 && kind == ".Transformer" && module.Path == "":
			err = m.readTransformer(from)
		case i == 1 && kind == ".Pooling":
			err = m.readPooling(from, module.Path)
		case i > 1 && kind == ".Dense":
			err = m.readDense(from, module.Path)
		case i > 1 && kind == ".Normalize":
			err = m.readNormalize(from, module.Path)
		default:
			err = from.Invalid(file, fmt.Sprintf("module %d is %q in %q: %s", i, module.Type, module.Path, want))
		}
		if err != nil {
			return nil, err
		}
	}
	return m, nil
}

func (m *Modules) readTransformer(from *checkpoint.Checkpoint) error {
	o, err1 := from.Optional("sentence_bert_config.json")
	whole, err2 := from.Optional("config_sentence_transformers.json")
	words, err3 := from.Optional("tokenizer_config.json")
	if err := cmp.Or(err1, err2, err3); err != nil {
		return err
	}
	m.Lowercase = settings.Get(o, "do_lower_case", false)
	limits := o
	if m.limitKey = "max_seq_length"; !o.Has(m.limitKey) {
		limits, m.limitKey = words, "model_max_length"
	}
	m.longest = int(min(settings.Positive(limits, m.limitKey, 1e9), 1e9))
	words.IgnoreRest()
	settings.OneOf(o, "transformer_task", "feature-extraction")
	settings.OneOf(o, "module_output_name", "token_embeddings")
	text := o.Child("modality_config").Child("text")
	settings.OneOf(text, "method", "forward")
	settings.OneOf(text, "method_output_name", "last_hidden_state")

	whole.Ignore("__version__ similarity_fn_name") // which compares embeddings, and does not change them
	settings.OneOf(whole, "model_type", "SentenceTransformer")
	prompt, ok := settings.Get[map[string]string](whole, "prompts", nil)[settings.Get(whole, "default_prompt_name", "")]
	if m.Prompt = prompt; !ok && whole.Has("default_prompt_name") {
		whole.Refuse("default_prompt_name", "want one of prompts")
	}
	return cmp.Or(o.Err(), whole.Err(), words.Err())
}

func (m *Modules) fits(length int) error {
	if length > m.longest {
		return fmt.Errorf("the input has %d tokens, and the model's %s is %d", length, m.limitKey, m.longest)
	}
	return nil
}

// poolings reduce one feature over a sentence's tokens.
var poolings = map[string]func(x []float64) float64{
	"cls":                  func(x []float64) float64 { return x[0] },
	"lasttoken":            func(x []float64) float64 { return x[len(x)-1] },
	"max":                  slices.Max[[]float64],
	"mean":                 func(x []float64) float64 { return sum(x) / float64(len(x)) },
	"mean_sqrt_len_tokens": func(x []float64) float64 { return sum(x) / math.Sqrt(float64(len(x))) },
	"weightedmean": func(x []float64) (mean float64) {
		for i, each := range x {
			mean += each * float64(2*(i+1)) / float64(len(x)*(len(x)+1))
		}
		return mean
	},
}

func sum(x []float64) (total float64) {
	for _, each := range x {
		total += each
	}
	return total
}

func (m *Modules) readPooling(from *checkpoint.Checkpoint, folder string) error {
	o, err := from.Settings(path.Join(folder, "config.json"))
	if err != nil {
		return err
	}
	o.Ignore("word_embedding_dimension embedding_dimension")
	if !settings.Get(o, "include_prompt", true) && m.Prompt != "" {
		o.Refuse("include_prompt", "leaving out the default prompt is not implemented")
	}
	// Older files have a flag for each mode, and their results are joined in this order.
	for _, old := range [][2]string{
		{"cls_token", "cls"}, {"max_tokens", "max"}, {"mean_tokens", "mean"},
		{"mean_sqrt_len_tokens", "mean_sqrt_len_tokens"}, {"weightedmean_tokens", "weightedmean"}, {"lasttoken", "lasttoken"},
	} {
		if settings.Get(o, "pooling_mode_"+old[0], false) {
			m.pooling = append(m.pooling, old[1])
		}
	}
	if m.pooling = settings.List(o, "pooling_mode", m.pooling...); len(m.pooling) == 0 {
		m.pooling = []string{"mean"}
	}
	if slices.ContainsFunc(m.pooling, func(mode string) bool { return poolings[mode] == nil }) {
		o.Refuse("pooling_mode", "that mode is not implemented")
	}
	return o.Err()
}

func (m *Modules) readDense(from *checkpoint.Checkpoint, folder string) error {
	o, err := from.Settings(path.Join(folder, "config.json"))
	if err != nil {
		return err
	}
	const tanh = "torch.nn.modules.activation.Tanh"
	outputs, biased := settings.Positive(o, "out_features", 0), settings.Get(o, "bias", true)
	bends := settings.OneOf(o, "activation_function", tanh, "torch.nn.modules.linear.Identity") == tanh
	o.Ignore("in_features") // the weight's shape is checked against what it gets
	actsOnSentences(o)
	settings.OneOf(o, "use_residual", false)
	m.steps = append(m.steps, func(x []float64) ([]float64, error) {
		names := []string{path.Join(folder, "linear.weight")}
		err := from.Check(names[0], []int{outputs, len(x)})
		if biased {
			names = append(names, path.Join(folder, "linear.bias"))
			err = cmp.Or(err, from.Check(names[1], []int{outputs}))
		}
		if err != nil {
			return nil, err
		}
		weights, err := from.Load(names)
		if err != nil {
			return nil, err
		}
		y := make([]float64, outputs)
		for i := range y {
			for j, w := range weights[0].Float32s()[i*len(x):][:len(x)] {
				y[i] += float64(w) * x[j]
			}
			if biased {
				y[i] += float64(weights[1].Float32s()[i])
			}
			if bends {
				y[i] = math.Tanh(y[i])
			}
		}
		return y, nil
	})
	return cmp.Or(o.Err(), from.AddWeights(folder))
}

func actsOnSentences(o *settings.Object) {
	settings.OneOf(o, "module_input_name", "sentence_embedding")
	settings.OneOf(o, "module_output_name", "sentence_embedding")
}

func (m *Modules) readNormalize(from *checkpoint.Checkpoint, folder string) error {
	o, err := from.Optional(path.Join(folder, "config.json"))
	if err != nil {
		return err
	}
	m.steps = append(m.steps, normalize)
	actsOnSentences(o)
	return o.Err()
}

func normalize(x []float64) ([]float64, error) {
	length := 0.0
	for _, each := range x {
		length = math.Hypot(length, each)
	}
	for i := range x {
		x[i] /= max(length, 1e-12)
	}
	return x, nil
}

// apply turns the states of a sentence's tokens into its embedding.
func (m *Modules) apply(states []float32, width int) (embedding []float32, err error) {
	var x []float64
	feature := make([]float64, len(states)/width)
	for _, mode := range m.pooling {
		for j := range width {
			for i := range feature {
				feature[i] = float64(states[i*width+j])
			}
			x = append(x, poolings[mode](feature))
		}
	}
	for _, step := range m.steps {
		if x, err = step(x); err != nil {
			return nil, err
		}
	}
	for _, each := range x {
		embedding = append(embedding, float32(each))
	}
	return embedding, nil
}
