package checkpoint

import (
	"bytes"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

const toy, shard = "some/toy", "part.safetensors"

// mockHub serves a sharded model at any commit, whose name is the model's type.
type mockHub struct {
	*httptest.Server
	cache string

	sync.Mutex
	main     string
	requests []string // of the shard, by their ranges
	// serve answers for the shard.
	serve func(http.ResponseWriter, *http.Request)
}

func whole(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(sample()))
}

func newMockHub(t *testing.T) *mockHub {
	h := &mockHub{cache: t.TempDir(), main: "first", serve: whole}
	routes := http.NewServeMux()
	routes.HandleFunc("/some/toy/resolve/{revision}/{file}", func(w http.ResponseWriter, r *http.Request) {
		h.Lock()
		defer h.Unlock()
		commit := r.PathValue("revision")
		if commit == "main" {
			commit, h.main = h.main, "second" // it moves as soon as it has been seen
		}
		w.Header().Set("X-Repo-Commit", commit)
		switch file := r.PathValue("file"); {
		case r.Header.Get("Authorization") != "Bearer secret":
			w.WriteHeader(http.StatusUnauthorized)
		case file == "config.json":
			_, _ = io.WriteString(w, "\ufeff{\r\n\"model_type\": \""+commit+"\"}")
		case file == "model.safetensors.index.json":
			_, _ = io.WriteString(w, `{"weight_map": {"f32": "part.safetensors", "f16": "part.safetensors"}}`)
		case file == shard && commit != "second":
			h.requests = append(h.requests, r.Header.Get("Range"))
			h.serve(w, r)
		default:
			http.NotFound(w, r)
		}
	})
	h.Server = httptest.NewServer(routes)
	t.Cleanup(h.Close)
	for variable, value := range map[string]string{
		"HF_ENDPOINT": h.URL + "/", "HF_TOKEN": "secret", "HF_HUB_OFFLINE": "", "XDG_CACHE_HOME": h.cache, "HOME": h.cache, "LocalAppData": h.cache,
	} {
		t.Setenv(variable, value)
	}
	return h
}

func (h *mockHub) answer(serve http.HandlerFunc) {
	h.Lock()
	defer h.Unlock()
	h.serve = serve
}

func (h *mockHub) partials() (n int) {
	_ = filepath.WalkDir(h.cache, func(path string, _ fs.DirEntry, _ error) error {
		n += strings.Count(filepath.Base(path), "partial")
		return nil
	})
	return n
}

// wantWhole opens a model, and checks its commit and its weights.
func wantWhole(t *testing.T, name, commit string) {
	t.Helper()
	c, err := Open(name, io.Discard)
	if err != nil {
		t.Error(err)
		return
	}
	tensors, err := c.Load([]string{"f32", "f16", "bf16"})
	if _, absent := c.Optional("modules.json"); err != nil || absent != nil || c.Type != commit {
		t.Errorf("errors %v and %v, commit %q", err, absent, c.Type)
	}
	for _, x := range tensors {
		if !slices.Equal(x.Float32s(), []float32{1.5, -2}) {
			t.Errorf("got %v", x)
		}
	}
}

func wantError(t *testing.T, name, want string) {
	t.Helper()
	if _, err := Open(name, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s gives the error %v, want one with %q", name, err, want)
	}
}

func TestOneCommitIsFetchedOnceAndOpensOffline(t *testing.T) {
	h := newMockHub(t)
	wantError(t, "some/other", "some/other/resolve/main/config.json: 404")
	h.answer(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	wantError(t, toy, "502")
	h.answer(whole)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() { wantWhole(t, toy, "first") })
	}
	wg.Wait()
	wantWhole(t, toy+"@v1", "v1")
	if h.Close(); len(h.requests) != 3 {
		t.Errorf("the shard was asked for %d times, want one failure and once for each commit", len(h.requests))
	}
	wantWhole(t, toy, "first")
	t.Setenv("HF_HUB_OFFLINE", "1")
	wantWhole(t, toy+"@v1", "v1")
	wantError(t, toy+"@v2", "HF_HUB_OFFLINE")
}

// dropping sends the first bytes of a body, and then breaks the connection.
type dropping struct {
	http.ResponseWriter
	bytes int
}

func (d dropping) Write(p []byte) (int, error) {
	_, _ = d.ResponseWriter.Write(p[:d.bytes])
	d.ResponseWriter.(http.Flusher).Flush()
	panic(http.ErrAbortHandler)
}

func TestInterruptedDownloadsResume(t *testing.T) {
	for name, last := range map[string]http.HandlerFunc{
		"ranges":    whole,
		"no ranges": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(sample()) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newMockHub(t)
			h.answer(func(w http.ResponseWriter, r *http.Request) { whole(dropping{w, 20}, r) })
			for range 3 {
				wantError(t, toy, "run again to resume")
			}
			left := h.partials()
			h.answer(last)
			wantWhole(t, toy, "first")
			if h.Close(); left != 1 || h.partials() != 0 || !slices.Equal(h.requests, []string{"", "bytes=20-", "bytes=40-", "bytes=60-"}) {
				t.Errorf("%d partial files, then %d, after the ranges %q", left, h.partials(), h.requests)
			}
		})
	}
}

func TestADownloadThatBrokeAfterItsLastByteIsKept(t *testing.T) {
	h := newMockHub(t)
	h.answer(func(w http.ResponseWriter, _ *http.Request) { _, _ = dropping{w, len(sample())}.Write(sample()) })
	wantError(t, toy, "run again to resume")
	h.answer(whole)
	wantWhole(t, toy, "first")
	if h.Close(); !slices.Equal(h.requests, []string{"", "bytes=" + strconv.Itoa(len(sample())) + "-"}) {
		t.Errorf("the ranges were %q", h.requests)
	}
}

func TestTheTokenStaysAtItsOrigin(t *testing.T) {
	h := newMockHub(t)
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { // the same host, at another port
		if token := r.Header.Get("Authorization"); token != "" {
			t.Errorf("another origin got %q", token)
		}
		whole(w, r)
	}))
	defer store.Close()
	h.answer(func(w http.ResponseWriter, r *http.Request) {
		to := store.URL
		if r.URL.RawQuery == "" { // a redirect within the hub needs the token
			to = r.URL.Path + "?moved"
		}
		http.Redirect(w, r, to, http.StatusFound)
	})
	wantWhole(t, toy, "first")
}

func TestAHubMustKeepToTheCommit(t *testing.T) {
	h := newMockHub(t)
	h.answer(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Repo-Commit", "second")
		whole(w, r)
	})
	wantError(t, toy, "no longer serves commit first")
	bare := httptest.NewServer(http.HandlerFunc(whole))
	defer bare.Close()
	t.Setenv("HF_ENDPOINT", bare.URL)
	wantError(t, "some/other", "cannot be pinned")
}
