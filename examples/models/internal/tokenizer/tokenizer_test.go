package tokenizer

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func object(t *testing.T, text string) *settings.Object {
	path := filepath.Join(t.TempDir(), "file.json")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	o, err := settings.Read(path)
	check(t, err)
	return o
}

// small reads a tokenizer of testdata/make_tokenizers.py, with one part of its text replaced.
func small(t *testing.T, name, old, with, config string, lowercase bool) (*Tokenizer, error) {
	text, err := os.ReadFile("testdata/" + name + ".json")
	check(t, err)
	return New(object(t, strings.Replace(string(text), old, with, 1)), object(t, config), lowercase)
}

func published(t *testing.T, name string) (*Tokenizer, error) {
	if os.Getenv("FUSEGRAPH_DOWNLOAD") != "1" {
		t.Skip("set FUSEGRAPH_DOWNLOAD=1 to download " + name)
	}
	from, err := checkpoint.Open(name, io.Discard)
	check(t, err)
	file, err := from.Settings("tokenizer.json")
	check(t, err)
	config, err := from.Settings("tokenizer_config.json")
	check(t, err)
	return New(file, config, false)
}

func TestIDsEqualTheLibrarys(t *testing.T) {
	want, err := settings.Decode[struct {
		Texts   []string
		Results map[string][]struct {
			IDs  []int
			Text string
		}
	}]("testdata/ids.json")
	check(t, err)
	for name, results := range want.Results {
		t.Run(name, func(t *testing.T) {
			var words *Tokenizer
			if strings.Contains(name, "/") {
				words, err = published(t, name)
			} else {
				words, err = small(t, name, "", "", "{}", false)
			}
			check(t, err)
			for i, text := range want.Texts {
				if ids, err := words.Encode(text); err != nil || !slices.Equal(ids, results[i].IDs) {
					t.Errorf("%+q gives %v and the error %v, want %v", text, ids, err, results[i].IDs)
				}
				if got := words.Decode(results[i].IDs); got != results[i].Text {
					t.Errorf("%+q comes back as %+q, want %+q", text, got, results[i].Text)
				}
			}
		})
	}
}

func TestWhatIsNotImplementedIsNamed(t *testing.T) {
	for _, c := range []struct{ name, old, with, config, want string }{
		{"bytelevel", `"NFC"`, `"Nmt"`, `{}`, `normalizer.type is "Nmt"`},
		{"bytelevel", `"dropout":null`, `"dropout":0.1`, `{}`, "model.dropout is 0.1"},
		{"bytelevel", `"end_of_word_suffix":null`, `"end_of_word_suffix":"</w>"`, `{}`, "model.end_of_word_suffix"},
		{"bytelevel", `"merges":[`, `"merges":[["no","such"],`, `{}`, "model.merges"},
		{"wordpiece", `"BertPreTokenizer"`, `"BertPreTokenizer","novel":1`, `{}`, "pre_tokenizer.novel is 1"},
		{"wordpiece", `"type":"WordPiece","unk_token"`, `"type":"WordLevel","unk_token"`, `{}`, `model.type is "WordLevel"`},
		{"wordpiece", `"id":0`, `"id":5`, `{}`, "added_tokens[0].id is 5"},
		{"unigram", `" {2,}"`, `"\\s+"`, `{}`, "normalizer.normalizers[1].pattern"},
		{"unigram", `"always"`, `"first"`, `{}`, "pre_tokenizer.prepend_scheme"},
		{"unigram", `"precompiled_charsmap":"`, `"precompiled_charsmap":"////`, `{}`, "cut off"},
		{"gemma", `"MergedWithPrevious"`, `"Isolated"`, `{}`, "pre_tokenizer.behavior"},
		{"wordpiece", "", "", `{"do_lower_case": false}`, "do_lower_case is false"},
		{"gemma", "", "", `{"add_eos_token": true}`, "add_eos_token is true"},
		{"gemma", "", "", `{"split_special_tokens": true}`, "split_special_tokens is true"},
		{"gemma", "", "", `{"added_tokens_decoder": {"900": {"content": "<new>"}}}`, "lack <new>"},
	} {
		if _, err := small(t, c.name, c.old, c.with, c.config, false); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got the error %v, want one with %s", err, c.want)
		}
	}
	words, err := small(t, "bytelevel", "", "", "{}", false)
	check(t, err)
	for text, want := range map[string]string{"caf\xe9": "UTF-8", "a" + strings.Repeat("\u0301", 40): "combining marks"} {
		if _, err := words.Encode(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+q gives the error %v", text, err)
		}
	}
}

func TestLowercaseIsAdded(t *testing.T) {
	for _, lowercase := range []bool{false, true} {
		words, err := small(t, "bytelevel", "", "", "{}", lowercase)
		check(t, err)
		upper, err := words.Encode("PARIS")
		check(t, err)
		if lower, err := words.Encode("paris"); err != nil || slices.Equal(upper, lower) != lowercase {
			t.Errorf("with lowercase %v: got %v, %v and the error %v", lowercase, upper, lower, err)
		}
	}
}
