package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
)

var hubName = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)

// source finds a model's files, in a folder or on the Hugging Face hub.
type source struct {
	dir      string
	url      string // empty for a plain folder
	progress io.Writer
}

// locate takes name for a folder if there is one, and otherwise for a model on the hub.
func locate(name string, progress io.Writer) (source, error) {
	if info, err := os.Stat(name); err == nil && info.IsDir() {
		return source{dir: name, progress: progress}, nil
	}
	if !hubName.MatchString(name) {
		return source{}, fmt.Errorf("%q is neither a folder nor a Hugging Face name such as google/flan-t5-small", name)
	}
	cache, err := os.UserCacheDir()
	url := cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co") + "/" + name + "/resolve/main/"
	return source{filepath.Join(cache, "fusegraph-models", filepath.FromSlash(name)), url, progress}, err
}

// path returns where a file is, downloading it first if need be. The error for a missing one is fs.ErrNotExist.
func (s source) path(file string) (string, error) {
	if file != filepath.Base(file) || !filepath.IsLocal(file) {
		return "", fmt.Errorf("%q is not a plain file name", file)
	}
	path := filepath.Join(s.dir, file)
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && s.url != "" {
		if err = s.download(file, path); err != nil {
			err = fmt.Errorf("downloading %s: %w", s.url+file, err)
		}
	}
	return path, err
}

func (s source) download(file, path string) (err error) {
	request, err := http.NewRequest(http.MethodGet, s.url+file, nil)
	if err != nil {
		return err
	}
	if token := os.Getenv("HF_TOKEN"); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, response.Body.Close()) }()
	switch response.StatusCode {
	case http.StatusOK:
	case http.StatusNotFound:
		return fs.ErrNotExist
	default:
		return fmt.Errorf("%s; check the name, and set HF_TOKEN for a gated model", response.Status)
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	// The file gets its name only once it is whole.
	partial, err := os.CreateTemp(s.dir, file+".*.partial")
	if err != nil {
		return err
	}
	m := &meter{out: s.progress, what: "downloading " + file, total: response.ContentLength}
	_, err = io.Copy(io.MultiWriter(partial, m), response.Body)
	m.finish()
	if err = errors.Join(err, partial.Close()); err != nil {
		return errors.Join(err, os.Remove(partial.Name()))
	}
	return os.Rename(partial.Name(), path)
}

// meter shows progress on one line, which it rewrites.
type meter struct {
	out                io.Writer
	what               string
	done, total, shown int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.add(int64(len(p)))
	return len(p), nil
}

func (m *meter) add(bytes int64) {
	if m.done += bytes; m.done-m.shown >= max(m.total/50, 1<<20) {
		m.show("")
	}
}

func (m *meter) show(end string) {
	m.shown = m.done
	_, _ = fmt.Fprintf(m.out, "\r%s: %.1f of %.1f MB%s", m.what, float64(m.done)/1e6, float64(max(m.total, m.done))/1e6, end)
}

func (m *meter) finish() {
	if m.done > 0 {
		m.show("\n")
	}
}
