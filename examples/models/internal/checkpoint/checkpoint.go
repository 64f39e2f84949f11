// Package checkpoint reads a Hugging Face model: its config.json and its safetensors files.
package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"gorgonia.org/tensor"
)

// Checkpoint is a model whose weights are read when they are first asked for.
type Checkpoint struct {
	source
	// Type is the config's model_type.
	Type string
	// Reports, if set, gets the report of each machine that is built from the model.
	Reports io.Writer
	entries map[string]entry
	loaded  map[string]*tensor.Dense
}

// Open reads the config and the weights' headers of the model in a folder, or
// of one on the hub. It reports downloading and loading to progress.
func Open(name string, progress io.Writer) (*Checkpoint, error) {
	s, err := locate(name, progress)
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{source: s, entries: map[string]entry{}, loaded: map[string]*tensor.Dense{}}
	config, err := Config(c, struct {
		Type string `json:"model_type"`
	}{})
	if err != nil {
		return nil, err
	}
	c.Type = config.Type
	files, err := c.weightFiles()
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		path, err := c.path(file)
		if err != nil {
			return nil, err
		}
		entries, err := readEntries(path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		maps.Copy(c.entries, entries)
	}
	return c, nil
}

func (c *Checkpoint) weightFiles() ([]string, error) {
	const single = "model.safetensors"
	_, err := c.path(single)
	if !errors.Is(err, fs.ErrNotExist) {
		return []string{single}, err
	}
	index, indexErr := readJSON(c, single+".index.json", struct {
		Files map[string]string `json:"weight_map"`
	}{})
	if errors.Is(indexErr, fs.ErrNotExist) {
		return nil, err
	}
	return slices.Compact(slices.Sorted(maps.Values(index.Files))), indexErr
}

// Config returns defaults, overlaid with config.json.
func Config[T any](c *Checkpoint, defaults T) (T, error) { return readJSON(c, "config.json", defaults) }

func readJSON[T any](c *Checkpoint, file string, into T) (T, error) {
	path, err := c.path(file)
	if err != nil {
		return into, err
	}
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &into)
	}
	if err != nil {
		return into, fmt.Errorf("%s: %w", path, err)
	}
	return into, nil
}

// Path returns where one of the model's files is, downloading it first if need be.
func (c *Checkpoint) Path(file string) (string, error) { return c.path(file) }

// Invalid returns an error that blames config.json.
func (c *Checkpoint) Invalid(why string) error {
	return fmt.Errorf("%s: %s", filepath.Join(c.dir, "config.json"), why)
}

// Check reports whether the weights hold a tensor of the shape that the config implies. It reads nothing.
func (c *Checkpoint) Check(name string, shape []int) error {
	e, ok := c.entries[name]
	switch {
	case !ok:
		return c.Invalid(fmt.Sprintf("it implies a tensor %q, which the safetensors files beside it lack", name))
	case !slices.Equal(e.shape, shape):
		return fmt.Errorf("%s: tensor %q has the shape %v, but config.json implies %v", e.path, name, e.shape, shape)
	case widen[e.dtype] == nil:
		return fmt.Errorf("%s: tensor %q is %v; want F32, F16 or BF16", e.path, name, e.dtype)
	}
	return nil
}

// Load returns checked tensors in float32. Each is read once, and shared between the graphs that use it.
func (c *Checkpoint) Load(names []string) ([]*tensor.Dense, error) {
	m := &meter{out: c.progress, what: "loading weights"}
	defer m.finish()
	for _, name := range names {
		if c.loaded[name] == nil {
			m.total += c.entries[name].bytes
		}
	}
	out := make([]*tensor.Dense, len(names))
	for i, name := range names {
		if e := c.entries[name]; c.loaded[name] == nil {
			data, err := e.read()
			if err != nil {
				return nil, fmt.Errorf("%s: tensor %q: %w", e.path, name, err)
			}
			c.loaded[name] = tensor.New(tensor.WithShape(e.shape...), tensor.WithBacking(data))
			m.add(e.bytes)
		}
		out[i] = c.loaded[name]
	}
	return out, nil
}
