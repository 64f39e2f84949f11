package checkpoint

import (
	"bytes"
	"encoding/binary"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

// sample holds 1.5 and -2 in each element type.
func sample() []byte {
	header := `{"f32":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"f16":{"dtype":"F16","shape":[2],"data_offsets":[8,12]},` +
		`"bf16":{"dtype":"BF16","shape":[2],"data_offsets":[12,16]}}`
	data := []byte{0, 0, 0xc0, 0x3f, 0, 0, 0, 0xc0, 0, 0x3e, 0, 0xc0, 0xc0, 0x3f, 0, 0xc0}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func TestShardedModelFromAHub(t *testing.T) {
	files := map[string][]byte{
		"config.json":                  []byte("\ufeff{\r\n\"model_type\": \"toy\"}"),
		"model.safetensors.index.json": []byte(`{"weight_map": {"f32": "part.safetensors", "f16": "part.safetensors"}}`),
		"part.safetensors":             sample(),
	}
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if file, ok := files[strings.TrimPrefix(r.URL.Path, "/some/toy/resolve/main/")]; ok {
			_, _ = w.Write(file)
		} else {
			http.NotFound(w, r)
		}
	}))
	defer hub.Close()
	t.Setenv("HF_ENDPOINT", hub.URL)
	for _, variable := range []string{"XDG_CACHE_HOME", "HOME", "LocalAppData"} {
		t.Setenv(variable, t.TempDir())
	}
	var progress strings.Builder
	c, err := Open("some/toy", &progress)
	if err != nil {
		t.Fatal(err)
	}
	tensors, err := c.Load([]string{"f32", "f16", "bf16"})
	if err != nil || c.Type != "toy" || !strings.Contains(progress.String(), "downloading part.safetensors") {
		t.Fatalf("error %v, type %q, progress %q", err, c.Type, &progress)
	}
	for _, x := range tensors {
		if !slices.Equal(x.Float32s(), []float32{1.5, -2}) {
			t.Errorf("got %v", x)
		}
	}
	if _, err := Open("some/other", &progress); err == nil || !strings.Contains(err.Error(), "some/other/resolve/main/config.json") {
		t.Errorf("a missing model gives %v", err)
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(sample())
	f.Fuzz(func(t *testing.T, file []byte) {
		entries, _ := parseHeader("fuzz", bytes.NewReader(file), int64(len(file)))
		for name, e := range entries {
			if e.offset < 8 || e.bytes < 0 || e.offset+e.bytes > int64(len(file)) {
				t.Errorf("tensor %q lies outside the file: %+v", name, e)
			}
		}
	})
}
