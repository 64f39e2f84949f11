package tokenizer

import (
	"encoding/json"
	"errors"
	"maps"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// model appends the ids of a word.
type model func(ids []int, word string) []int

// entry is a JSON array of a token and a number.
type entry[T int | float64] struct {
	token string
	value T
}

func (e *entry[T]) UnmarshalJSON(data []byte) error {
	var parts [2]json.RawMessage
	if err := json.Unmarshal(data, &parts); err != nil {
		return err
	}
	return errors.Join(json.Unmarshal(parts[0], &e.token), json.Unmarshal(parts[1], &e.value))
}

// readModel returns a model and a vocabulary, which the model does not share.
func readModel(o *settings.Object) (model, map[string]int) {
	kind := settings.OneOf(o, "type", "", "WordPiece", "BPE", "Unigram") // early files have none
	if kind == "Unigram" || kind == "" && o.Has("unk_id") {
		u := readUnigram(o)
		return u.encode, maps.Clone(u.ids)
	}
	ids := settings.Get(o, "vocab", map[string]int{})
	if len(ids) == 0 {
		o.Refuse("vocab", "want a vocabulary")
	}
	unknown, ok := ids[settings.Get(o, "unk_token", "")]
	isBPE := kind == "BPE" || kind == "" && o.Has("merges")
	if !ok {
		if unknown = -1; o.Has("unk_token") || !isBPE {
			o.Refuse("unk_token", "want a token of the vocabulary")
		}
	}
	if isBPE {
		return readBPE(o, ids, unknown).encode, maps.Clone(ids)
	}
	return wordPiece{ids, unknown, settings.Get(o, "continuing_subword_prefix", "##"), settings.Get(o, "max_input_chars_per_word", 100)}.encode, maps.Clone(ids)
}

// wordPiece takes the longest token each time. A word that it cannot finish is one unknown token.
type wordPiece struct {
	ids     map[string]int
	unknown int
	prefix  string
	longest int // of a word, in characters
}

func (w wordPiece) encode(ids []int, word string) []int {
	if utf8.RuneCountInString(word) > w.longest {
		return append(ids, w.unknown)
	}
	before := len(ids)
	for prefix, end := "", len(word); word != ""; {
		if id, ok := w.ids[prefix+word[:end]]; ok {
			ids, word, prefix, end = append(ids, id), word[end:], w.prefix, len(word)-end
		} else if end--; end == 0 {
			return append(ids[:before], w.unknown)
		}
	}
	return ids
}

// unigram takes the tokens whose scores have the largest sum.
type unigram struct {
	ids          map[string]int
	scores       []float64
	unknown      int
	unknownScore float64
	longest      int // of a token, in bytes
}

func readUnigram(o *settings.Object) *unigram {
	const penalty = 10
	settings.OneOf(o, "byte_fallback", false)
	u := &unigram{ids: map[string]int{}, unknown: settings.Get(o, "unk_id", -1), unknownScore: math.Inf(1)}
	for id, e := range settings.Get[[]entry[float64]](o, "vocab", nil) {
		u.ids[e.token], u.scores = id, append(u.scores, e.value)
		u.longest, u.unknownScore = max(u.longest, len(e.token)), min(u.unknownScore, e.value-penalty)
	}
	if u.unknown < 0 || u.unknown >= len(u.scores) {
		o.Refuse("unk_id", "want an id of the vocabulary")
	}
	return u
}

func (u *unigram) encode(ids []int, word string) []int {
	type path struct {
		score      float64
		length, id int // of its last token
	}
	best := make([]path, len(word)+1) // by where it ends
	for start, r := range word {
		offer := func(length, id int, score float64) {
			if end := &best[start+length]; end.length == 0 || best[start].score+score > end.score {
				*end = path{best[start].score + score, length, id}
			}
		}
		for length := 1; length <= min(u.longest, len(word)-start); length++ {
			if id, ok := u.ids[word[start:start+length]]; ok {
				offer(length, id, u.scores[id])
			}
		}
		if _, ok := u.ids[string(r)]; !ok {
			offer(utf8.RuneLen(r), u.unknown, u.unknownScore)
		}
	}
	before := len(ids)
	for end := len(word); end > 0; end -= best[end].length {
		if id := best[end].id; id != u.unknown || len(ids) == before || ids[len(ids)-1] != id {
			ids = append(ids, id)
		}
	}
	slices.Reverse(ids[before:])
	return ids
}
