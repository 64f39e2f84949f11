package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
)

func TestDamagedFilesAreNamed(t *testing.T) {
	replace := func(old, with string) func([]byte) []byte {
		return func(b []byte) []byte { return bytes.Replace(b, []byte(old), []byte(with), 1) }
	}
	const weights, config = "model.safetensors", "config.json"
	for name, c := range map[string]struct {
		file   string
		damage func([]byte) []byte
		want   []string
	}{
		"cut off":         {weights, func(b []byte) []byte { return b[:len(b)-1] }, []string{weights, "model.norm.weight", "cut off"}},
		"not a number":    {weights, func(b []byte) []byte { return append(b[:len(b)-2], 0xff, 0x7f) }, []string{weights, "model.norm.weight", "NaN"}},
		"no header":       {weights, func(b []byte) []byte { return b[:20] }, []string{weights, "header"}},
		"wrong size":      {weights, replace("[40,32]", "[41,32]"), []string{weights, "model.embed_tokens.weight"}},
		"broken config":   {config, func(b []byte) []byte { return b[:30] }, []string{config}},
		"huge vocabulary": {config, replace(`"vocab_size": 40`, `"vocab_size": 4000000000`), []string{weights, "model.embed_tokens.weight", config}},
		"huge heads":      {config, replace(`"head_dim": 16`, `"head_dim": 1600000000`), []string{weights, "k_proj", config}},
		"no heads":        {config, replace(`"num_attention_heads": 4`, `"num_attention_heads": 0`), []string{config, "num_attention_heads is 0"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := smallGemma(t)
			whole, err := os.ReadFile(filepath.Join(dir, c.file))
			check(t, err)
			check(t, os.WriteFile(filepath.Join(dir, c.file), c.damage(whole), 0o600))
			var g *model.Gemma
			from, err := checkpoint.Open(dir, io.Discard)
			if err == nil {
				g, err = model.NewGemma(from, 1, 8)
			}
			if err == nil {
				_, err = g.Feed([]int{1})
			}
			for _, part := range c.want {
				if err == nil || !strings.Contains(err.Error(), part) {
					t.Errorf("got the error %v, want one that mentions %q", err, part)
				}
			}
		})
	}
}
