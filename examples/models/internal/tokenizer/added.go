package tokenizer

import (
	"fmt"
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// addedToken is a text that is always one token.
type addedToken struct {
	text                       string
	id                         int
	singleWord, lstrip, rstrip bool
}

// addedTokens lists tokens by their first byte.
type addedTokens [256][]addedToken

func (t *Tokenizer) add(o *settings.Object) {
	token := addedToken{
		settings.Get(o, "content", ""), settings.Get(o, "id", -1),
		settings.Get(o, "single_word", false), settings.Get(o, "lstrip", false), settings.Get(o, "rstrip", false),
	}
	want, known := t.ids[token.text]
	if !known {
		want = len(t.tokens)
	}
	if token.id != want {
		o.Refuse("id", fmt.Sprint("the vocabulary implies ", want))
	}
	t.ids[token.text], t.special[token.id] = token.id, settings.Get(o, "special", false)
	among := &t.raw
	if settings.Get(o, "normalized", false) {
		among, token.text = &t.normalized, t.normalize(token.text)
	}
	if t.tokens[token.id] = token.text; token.text == "" {
		o.Refuse("content", "nothing of it is left to match")
		return
	}
	among[token.text[0]] = append(among[token.text[0]], token)
}

// cut yields each stretch of text, with the id of the added token that ends it, or with none at the end.
func (a *addedTokens) cut(text string) iter.Seq2[string, []int] {
	return func(yield func(string, []int) bool) {
		from := 0
		for at := 0; at < len(text); {
			var longest addedToken
			for _, token := range a[text[at]] {
				if len(token.text) > len(longest.text) && strings.HasPrefix(text[at:], token.text) {
					longest = token
				}
			}
			start, end := at, at+len(longest.text)
			if at = max(end, at+1); start == end || longest.singleWord && touchesWord(text[:start], text[end:]) {
				continue
			}
			plain := text[min(from, start):start]
			if longest.lstrip {
				plain = strings.TrimRightFunc(plain, unicode.IsSpace)
			}
			if from = end; longest.rstrip {
				from = len(text) - len(strings.TrimLeftFunc(text[end:], unicode.IsSpace))
			}
			if !yield(plain, []int{longest.id}) {
				return
			}
		}
		yield(text[from:], nil)
	}
}

// wordClasses make up \w, as Unicode's regular expressions define it.
var wordClasses = []*unicode.RangeTable{unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control}

func touchesWord(before, after string) bool {
	last, _ := utf8.DecodeLastRuneInString(before)
	next, _ := utf8.DecodeRuneInString(after)
	return unicode.In(last, wordClasses...) || unicode.In(next, wordClasses...)
}
