package safetensors

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/textfile"
)

const (
	extension = ".safetensors"
	wholeName = "model" + extension // it takes precedence over an index
	indexName = wholeName + ".index.json"
)

// index says which shard holds each tensor.
type index struct {
	Shards map[string]string `json:"weight_map"`
}

func (x index) files() []string { return slices.Compact(slices.Sorted(maps.Values(x.Shards))) }

func readIndex(folder string) (x index, err error) {
	path := filepath.Join(folder, indexName)
	data, err := os.ReadFile(path)
	if err != nil {
		return x, err
	}
	text, err := textfile.Decode(string(data))
	if err == nil {
		err = json.Unmarshal([]byte(text), &x)
	}
	for _, file := range x.files() {
		if err == nil && (!filepath.IsLocal(file) || filepath.Ext(file) != extension) {
			err = fmt.Errorf("the shard %q is no safetensors file in this folder", file)
		}
	}
	if err != nil {
		return index{}, fmt.Errorf("%s: %w", path, err)
	}
	return x, nil
}

// List reads the headers of a file or a folder, and returns the tensors by name.
func List(path string) (map[string]Entry, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return listFile(path)
	}
	entries, err := listFile(filepath.Join(path, wholeName))
	if !errors.Is(err, fs.ErrNotExist) {
		return entries, err
	}
	x, err := readIndex(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s has neither %s nor %s: %w", path, wholeName, indexName, fs.ErrNotExist)
	}
	if err != nil {
		return nil, err
	}
	return listShards(path, x)
}

func listShards(folder string, x index) (map[string]Entry, error) {
	shards, entries := map[string]map[string]Entry{}, map[string]Entry{}
	for _, name := range slices.Sorted(maps.Keys(x.Shards)) {
		path := filepath.Join(folder, x.Shards[name])
		if shards[path] == nil {
			var err error
			if shards[path], err = listFile(path); err != nil {
				return nil, fmt.Errorf("the shard of tensor %q: %w", name, err)
			}
		}
		var ok bool
		if entries[name], ok = shards[path][name]; !ok {
			return nil, fmt.Errorf("%s lacks the tensor %q, which the index puts there", path, name)
		}
	}
	return entries, nil
}

func listFile(path string) (entries map[string]Entry, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if entries, err = readHeader(f, info.Size()); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for name, e := range entries {
		e.File, e.listed = path, info
		entries[name] = e
	}
	return entries, nil
}
