// Package tokenizer gives the token ids that Hugging Face's tokenizers library gives for a
// tokenizer.json, with no padding or truncation. It refuses a file that needs more than it has.
package tokenizer

import (
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// Tokenizer turns text into ids and back.
type Tokenizer struct {
	raw, normalized addedTokens // matched before and after normalization
	normalize       func(string) string
	split           func(string) []string
	model           model
	before, after   []int // what the post-processor puts around a text
	decode          func([]string) []string

	ids     map[string]int
	tokens  map[int]string
	special map[int]bool

	lowercase  bool // the normalizer lowers case
	normalForm bool // the normalizer has a Unicode normal form
}

// New reads a tokenizer.json and its tokenizer_config.json, which may be empty. With lowercase it lowers the text's case first.
func New(file, config *settings.Object, lowercase bool) (*Tokenizer, error) {
	t := &Tokenizer{tokens: map[int]string{}, special: map[int]bool{}}
	settings.OneOf(file, "version", "1.0")
	file.Ignore("padding truncation") // transformers turns both off unless a call asks for them
	t.model, t.ids = readModel(file.Child("model"))
	for token, id := range t.ids {
		t.tokens[id] = token
	}
	t.normalize = t.readNormalizer(file.Child("normalizer"), config)
	if lowercase && !t.lowercase {
		t.normalize = chain(lower, t.normalize)
	}
	t.split = readPreTokenizer(file.Child("pre_tokenizer"), config)
	t.decode = readDecoder(file.Child("decoder"))
	t.readPostProcessor(file.Child("post_processor"))
	for _, token := range file.Children("added_tokens") {
		t.add(token)
	}
	if err := file.Err(); err != nil {
		return nil, err
	}
	t.checkConfig(config)
	return t, config.Err()
}

func chain[T any](steps ...func(T) T) func(T) T {
	return func(x T) T {
		for _, step := range steps {
			x = step(x)
		}
		return x
	}
}

func (t *Tokenizer) readPostProcessor(o *settings.Object) {
	switch settings.OneOf(o, "type", "", "TemplateProcessing", "BertProcessing", "RobertaProcessing", "ByteLevel") {
	case "TemplateProcessing":
		o.Ignore("pair")
		special := settings.Get[map[string]struct{ IDs []int }](o, "special_tokens", nil)
		side := &t.before
		for _, piece := range o.Children("single") {
			part := piece.Child("SpecialToken")
			if piece.Has("Sequence") && side != &t.after {
				part, side = piece.Child("Sequence"), &t.after
				settings.OneOf(part, "id", "A")
			} else if token, ok := special[settings.Get(part, "id", "")]; ok {
				*side = append(*side, token.IDs...)
			} else {
				part.Refuse("id", "want one of special_tokens")
			}
			settings.OneOf(part, "type_id", 0)
		}
		if side != &t.after {
			o.Refuse("single", "it has no place for the text")
		}
	case "BertProcessing", "RobertaProcessing":
		t.before, t.after = []int{settings.Get(o, "cls", entry[int]{}).value}, []int{settings.Get(o, "sep", entry[int]{}).value}
	}
	o.Ignore("add_prefix_space trim_offsets use_regex") // here they move only offsets
}

// agreed returns what tokenizer.json says, and refuses a config that says otherwise. Which of
// the two wins in transformers depends on its version and on the tokenizer's class.
func agreed(config *settings.Object, key string, value bool) bool {
	if settings.Get(config, key, value) != value {
		config.Refuse(key, "tokenizer.json says otherwise; make the two agree")
	}
	return value
}

// checkConfig refuses the keys of tokenizer_config.json by which transformers would depart from tokenizer.json.
func (t *Tokenizer) checkConfig(config *settings.Object) {
	settings.OneOf(config, "split_special_tokens", false)
	agreed(config, "add_bos_token", t.before != nil)
	agreed(config, "add_eos_token", t.after != nil)
	for id, token := range settings.Get[map[int]struct{ Content string }](config, "added_tokens_decoder", nil) {
		if _, added := t.special[id]; !added || t.ids[token.Content] != id {
			config.Refuse("added_tokens_decoder", "the added_tokens of tokenizer.json lack "+token.Content+" at that id")
		}
	}
	config.IgnoreRest()
}

// ID returns the id of a token.
func (t *Tokenizer) ID(token string) (id int, ok bool) {
	id, ok = t.ids[token]
	return id, ok
}

// Encode returns the ids of a text, with the special tokens that the model expects around it.
func (t *Tokenizer) Encode(text string) ([]int, error) {
	switch {
	case !utf8.ValidString(text):
		return nil, errors.New("it is not UTF-8")
	case t.normalForm && tooManyMarks(text):
		return nil, errors.New("it has more than 30 combining marks in a row")
	}
	ids := slices.Clone(t.before)
	for plain, id := range t.raw.cut(text) {
		for normal, id := range t.normalized.cut(t.normalize(plain)) {
			for _, word := range t.split(normal) {
				ids = t.model(ids, word)
			}
			ids = append(ids, id...)
		}
		ids = append(ids, id...)
	}
	return append(ids, t.after...), nil
}

// Decode returns the text of ids, without special tokens.
func (t *Tokenizer) Decode(ids []int) string {
	var tokens []string
	for _, id := range ids {
		if token, ok := t.tokens[id]; ok && !t.special[id] {
			tokens = append(tokens, token)
		}
	}
	return strings.Join(t.decode(tokens), "")
}
