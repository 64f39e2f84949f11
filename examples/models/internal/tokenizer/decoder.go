package tokenizer

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// readDecoder returns what turns tokens into the pieces of a text.
func readDecoder(o *settings.Object) func([]string) []string {
	switch settings.OneOf(o, "type", "", "Sequence", "WordPiece", "ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse") {
	case "Sequence":
		var steps []func([]string) []string
		for _, each := range o.Children("decoders") {
			steps = append(steps, readDecoder(each))
		}
		return chain(steps...)
	case "WordPiece":
		prefix, cleanup := settings.Get(o, "prefix", "##"), settings.Get(o, "cleanup", true)
		return eachToken(func(i int, token string) string {
			if rest, continues := strings.CutPrefix(token, prefix); i > 0 && continues {
				token = rest
			} else if i > 0 {
				token = " " + token
			}
			if cleanup {
				return closeUp.Replace(token)
			}
			return token
		})
	case "ByteLevel":
		o.Ignore("add_prefix_space trim_offsets use_regex")
		return joinByteLevel
	case "Metaspace":
		m := readMetaspace(o)
		return eachToken(func(i int, token string) string {
			if i == 0 && m.prepend {
				return strings.ReplaceAll(token, m.mark, "")
			}
			return strings.ReplaceAll(token, m.mark, " ")
		})
	case "Replace":
		replace := readReplace(o)
		return eachToken(func(_ int, token string) string { return replace(token) })
	case "ByteFallback":
		return joinByteTokens
	case "Fuse":
		return func(tokens []string) []string { return []string{strings.Join(tokens, "")} }
	}
	return func(tokens []string) []string { return []string{strings.Join(tokens, " ")} }
}

var closeUp = strings.NewReplacer(" .", ".", " ?", "?", " !", "!", " ,", ",", " n't", "n't", " 'm", "'m", " 's", "'s", " 've", "'ve", " 're", "'re")

func eachToken(change func(i int, token string) string) func([]string) []string {
	return func(tokens []string) []string {
		for i, token := range tokens {
			tokens[i] = change(i, token)
		}
		return tokens
	}
}

func joinByteLevel(tokens []string) []string {
	var all []byte
	for _, token := range tokens {
		var spelled []byte
		for _, r := range token {
			b := slices.Index(byteSpelling[:], r)
			if spelled = append(spelled, byte(b)); b < 0 { // an added token, which is plain text
				spelled = []byte(token)
				break
			}
		}
		all = append(all, spelled...)
	}
	text, _ := unicode.UTF8.NewDecoder().Bytes(all) // which replaces what it cannot read
	return []string{string(text)}
}

const byteToken = "<0x%02X>"

// joinByteTokens turns each run of tokens such as <0xC3> into its text.
func joinByteTokens(tokens []string) (pieces []string) {
	var run []byte
	for _, token := range append(tokens, "") {
		var b byte
		if _, err := fmt.Sscanf(token, byteToken, &b); err == nil && token == fmt.Sprintf(byteToken, b) {
			run = append(run, b)
			continue
		}
		if !utf8.Valid(run) {
			run = []byte(strings.Repeat(string(utf8.RuneError), len(run)))
		}
		pieces, run = append(pieces, string(run)+token), nil
	}
	return pieces
}
