package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// bpe starts from characters, and merges neighbours in the order of a list.
type bpe struct {
	ids                                  map[string]int
	merges                               map[[2]int]merge
	unknown                              int // or -1, to drop what is not known
	fuseUnknown, byteFallback, wholeWord bool
}

type merge struct{ rank, id int }

// pair is two tokens: an array, or in early files a string with a space between them.
type pair [2]string

func (p *pair) UnmarshalJSON(data []byte) error {
	if data[0] == '[' {
		return json.Unmarshal(data, (*[2]string)(p))
	}
	err := json.Unmarshal(data, &p[0])
	p[0], p[1], _ = strings.Cut(p[0], " ")
	return err
}

func readBPE(o *settings.Object, ids map[string]int, unknown int) *bpe {
	settings.OneOf(o, "dropout", 0.0)
	settings.OneOf(o, "continuing_subword_prefix", "")
	settings.OneOf(o, "end_of_word_suffix", "")
	b := &bpe{ids, map[[2]int]merge{}, unknown, settings.Get(o, "fuse_unk", false), settings.Get(o, "byte_fallback", false), settings.Get(o, "ignore_merges", false)}
	for rank, p := range settings.Get[[]pair](o, "merges", nil) {
		left, hasLeft := ids[p[0]]
		right, hasRight := ids[p[1]]
		id, ok := ids[p[0]+p[1]]
		if b.merges[[2]int{left, right}] = (merge{rank, id}); !hasLeft || !hasRight || !ok {
			o.Refuse("merges", fmt.Sprintf("the vocabulary lacks a token of %q", p))
		}
	}
	return b
}

// characters returns the ids that a word starts from.
func (b *bpe) characters(word string) (ids []int) {
	for _, r := range word {
		if id, ok := b.ids[string(r)]; ok {
			ids = append(ids, id)
		} else if bytes := b.bytes(string(r)); bytes != nil {
			ids = append(ids, bytes...)
		} else if fused := b.fuseUnknown && ids != nil && ids[len(ids)-1] == b.unknown; b.unknown >= 0 && !fused {
			ids = append(ids, b.unknown)
		}
	}
	return ids
}

func (b *bpe) bytes(character string) (ids []int) {
	for _, x := range []byte(character) {
		id, ok := b.ids[fmt.Sprintf(byteToken, x)]
		if ids = append(ids, id); !ok || !b.byteFallback {
			return nil
		}
	}
	return ids
}

func (b *bpe) encode(ids []int, word string) []int {
	if id, ok := b.ids[word]; ok && b.wholeWord {
		return append(ids, id)
	}
	// A word may be the whole text, so merges wait in a queue. A token that is merged into its left neighbour leaves a gap.
	const gap = -1
	type candidate struct{ rank, at int }
	var queue []candidate // the next is last
	tokens := b.characters(word)
	neighbour := func(at, step int) int {
		for at += step; at >= 0 && at < len(tokens) && tokens[at] == gap; {
			at += step
		}
		return at
	}
	find := func(at int) (m merge, ok bool) {
		if next := neighbour(at, 1); at >= 0 && next < len(tokens) {
			m, ok = b.merges[[2]int{tokens[at], tokens[next]}]
		}
		return m, ok
	}
	offer := func(at int) {
		if m, ok := find(at); ok {
			c := candidate{m.rank, at}
			i, _ := slices.BinarySearchFunc(queue, c, func(x, y candidate) int { return cmp.Or(y.rank-x.rank, y.at-x.at) })
			queue = slices.Insert(queue, i, c)
		}
	}
	for at := range tokens {
		offer(at)
	}
	for len(queue) > 0 {
		c := queue[len(queue)-1]
		queue = queue[:len(queue)-1]
		if m, ok := find(c.at); ok && m.rank == c.rank {
			tokens[c.at], tokens[neighbour(c.at, 1)] = m.id, gap
			offer(neighbour(c.at, -1))
			offer(c.at)
		}
	}
	return append(ids, slices.DeleteFunc(tokens, func(id int) bool { return id == gap })...)
}
