package tokenizer

import (
	"encoding/binary"
	"strings"

	"github.com/rivo/uniseg"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// charsMap is SentencePiece's normalizer: a double-array trie, whose leaves point into a run of NUL-ended replacements.
type charsMap struct {
	trie         []byte
	replacements string
}

func readCharsMap(o *settings.Object) func(string) string {
	const key = "precompiled_charsmap"
	data := settings.Get[[]byte](o, key, nil)
	if len(data) < 4 || int64(binary.LittleEndian.Uint32(data)) > int64(len(data)-4) {
		o.Refuse(key, "it is cut off")
		return chain[string]()
	}
	end := 4 + binary.LittleEndian.Uint32(data)
	return charsMap{data[4:end], string(data[end:])}.normalize
}

func (m charsMap) unit(i uint32) uint32 {
	if int64(i) >= int64(len(m.trie)/4) {
		return 0
	}
	return binary.LittleEndian.Uint32(m.trie[4*i:])
}

// find returns the replacement of text's shortest prefix that has one.
func (m charsMap) find(text string) (string, bool) {
	const isLeaf, hasLeaf, wideOffset = 1 << 31, 1 << 8, 1 << 9
	offset := func(unit uint32) uint32 { return unit >> 10 << (unit & wideOffset >> 6) }
	at := offset(m.unit(0))
	for _, b := range []byte(text) {
		at ^= uint32(b)
		unit := m.unit(at)
		if b == 0 || unit&(isLeaf|0xff) != uint32(b) {
			break
		}
		if at ^= offset(unit); unit&hasLeaf != 0 {
			replacement, _, ok := strings.Cut(m.replacements[min(int(m.unit(at)&^isLeaf), len(m.replacements)):], "\x00")
			return replacement, ok
		}
	}
	return "", false
}

// normalize follows the library, not SentencePiece: it replaces a short grapheme whole, and others character by character.
func (m charsMap) normalize(text string) string {
	var out strings.Builder
	for graphemes := uniseg.NewGraphemes(text); graphemes.Next(); {
		if replacement, ok := m.find(graphemes.Str()); ok && len(graphemes.Str()) < 6 {
			out.WriteString(replacement)
			continue
		}
		for _, r := range graphemes.Str() {
			if replacement, ok := m.find(string(r)); ok {
				out.WriteString(replacement)
			} else {
				out.WriteRune(r)
			}
		}
	}
	return out.String()
}
