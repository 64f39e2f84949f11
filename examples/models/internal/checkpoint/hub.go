package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/filelock"
)

var (
	hubName    = regexp.MustCompile(`^(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*))?$`)
	commitName = regexp.MustCompile(`^\w+$`)
)

// source finds a model's files, in a folder or on the Hugging Face hub.
type source struct {
	dir      string
	hub      *hub // nil for a plain folder
	progress io.Writer
}

// hub is one commit of a model. Its folder in the cache holds
//
//	refs/REVISION    the commit that a revision had when it was first asked for
//	COMMIT/FILE      a whole file
//	COMMIT/FILE.partial, COMMIT/FILE.absent
type hub struct {
	endpoint            *url.URL
	name, commit, cache string
}

// locate takes name for a folder if there is one, and otherwise for a model on the hub.
func locate(name string, progress io.Writer) (source, error) {
	info, err := os.Stat(name)
	if err == nil && info.IsDir() {
		return source{dir: name, progress: progress}, nil
	}
	parts := hubName.FindStringSubmatch(name)
	if parts == nil || err == nil {
		return source{}, fmt.Errorf("%q is neither a folder nor a Hugging Face name such as google/flan-t5-small", name)
	}
	endpoint, err := url.Parse(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"))
	if err != nil || endpoint.Host == "" {
		return source{}, errors.New("HF_ENDPOINT is not a URL such as https://huggingface.co")
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return source{}, err
	}
	h := &hub{endpoint: endpoint, name: parts[1], cache: filepath.Join(cache, "fusegraph-models", strings.ReplaceAll(parts[1], "/", "--"))}
	if err := h.pin(cmp.Or(parts[2], "main")); err != nil {
		return source{}, fmt.Errorf("%s is not a folder, and was not found on the hub: %w", name, err)
	}
	return source{filepath.Join(h.cache, h.commit), h, progress}, nil
}

// pin asks the hub for a revision's commit only once, so a model never mixes two, and opens with no network.
func (h *hub) pin(revision string) error {
	ref := filepath.Join(h.cache, "refs", revision)
	read := func() bool {
		commit, _ := os.ReadFile(ref) // if it cannot be read, it is written
		h.commit = string(commit)
		return commitName.Match(commit)
	}
	if read() {
		return nil
	}
	response, err := h.request(http.MethodHead, revision, "config.json", 0)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	commit := commitOf(response)
	if response.StatusCode != http.StatusOK {
		return h.refusal(response, revision, "config.json")
	} else if !commitName.MatchString(commit) {
		return fmt.Errorf("%s names no commit in X-Repo-Commit, so its files cannot be pinned", h.endpoint.Redacted())
	}
	return h.alone(ref, func() error {
		if read() {
			return nil
		}
		h.commit = commit
		if err := os.WriteFile(ref+".partial", []byte(commit), 0o600); err != nil {
			return err
		}
		return os.Rename(ref+".partial", ref)
	})
}

// commitOf also looks in the redirects that led to a response.
func commitOf(response *http.Response) (commit string) {
	for ; response != nil; response = response.Request.Response {
		commit = cmp.Or(response.Header.Get("X-Repo-Commit"), commit)
	}
	return commit
}

// alone makes a file's folder, and calls write while no other process writes to the model's cache.
func (h *hub) alone(path string, write func() error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	guard, err := os.OpenFile(filepath.Join(h.cache, ".lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	defer guard.Close()
	if err := filelock.Lock(guard); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return write()
}

// RoundTrip adds the token to each request for the hub's own scheme, host and port. Left to
// itself, package http would pass it on to other ports, to subdomains and to plain HTTP.
func (h *hub) RoundTrip(r *http.Request) (*http.Response, error) {
	if token := strings.TrimSpace(os.Getenv("HF_TOKEN")); token != "" && r.URL.Scheme == h.endpoint.Scheme && strings.EqualFold(r.URL.Host, h.endpoint.Host) {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+token)
	}
	return http.DefaultTransport.RoundTrip(r)
}

func (h *hub) url(revision, file string) *url.URL {
	u := h.endpoint.JoinPath(h.name, "resolve", revision)
	u.Path += "/" + file
	return u
}

func (h *hub) request(method, revision, file string, from int64) (*http.Response, error) {
	if slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(os.Getenv("HF_HUB_OFFLINE"))) {
		return nil, fmt.Errorf("%s is not in %s, and HF_HUB_OFFLINE is set", file, h.cache)
	}
	request, err := http.NewRequest(method, h.url(revision, file).String(), nil)
	if err != nil {
		return nil, err
	}
	if from > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", from))
	}
	return (&http.Client{Transport: h}).Do(request)
}

func (h *hub) refusal(response *http.Response, revision, file string) error {
	return fmt.Errorf("%s: %s; check the name, and set HF_TOKEN for a gated model", h.url(revision, file).Redacted(), response.Status)
}

// path returns where a file is, downloading it first if need be. The error for a missing one is fs.ErrNotExist.
func (s source) path(file string) (string, error) {
	if !filepath.IsLocal(file) {
		return "", fmt.Errorf("%q lies outside the model's folder", file)
	}
	path := filepath.Join(s.dir, file)
	unknown := func() bool {
		_, present := os.Stat(path)
		_, absent := os.Stat(path + ".absent")
		return present != nil && absent != nil
	}
	if s.hub != nil && unknown() {
		if err := s.hub.alone(path, func() error {
			if !unknown() {
				return nil
			}
			return s.hub.download(file, path, s.progress)
		}); err != nil {
			return "", fmt.Errorf("downloading %s: %w", file, err)
		}
	}
	_, err := os.Stat(path)
	if s.hub != nil && errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%s: %w", s.hub.url(s.hub.commit, file).Redacted(), fs.ErrNotExist)
	}
	return path, err
}

// download goes on from what an earlier one left. The file gets its name only once it is whole.
func (h *hub) download(file, path string, progress io.Writer) error {
	partial, from := path+".partial", int64(0)
	if info, err := os.Stat(partial); err == nil {
		from = info.Size()
	}
	response, err := h.request(http.MethodGet, h.commit, file, from)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	m := &meter{out: progress, what: "downloading " + file, total: response.ContentLength}
	switch status, code, commit := response.StatusCode, response.Header.Get("X-Error-Code"), commitOf(response); {
	case commit != "" && commit != h.commit, code == "RevisionNotFound":
		return fmt.Errorf("the hub no longer serves commit %s; remove %s to start again", h.commit, h.cache)
	case status == http.StatusOK:
	case status == http.StatusPartialContent:
		var last int64
		if _, err := fmt.Sscanf(response.Header.Get("Content-Range"), "bytes %d-%d/%d", &m.done, &last, &m.total); err != nil || m.done > from {
			return fmt.Errorf("the hub sent the range %q for one from %d", response.Header.Get("Content-Range"), from)
		}
	case status == http.StatusRequestedRangeNotSatisfiable && from > 0:
		if response.Header.Get("Content-Range") == fmt.Sprint("bytes */", from) {
			return os.Rename(partial, path)
		}
		if err := os.Remove(partial); err != nil {
			return err
		}
		return h.download(file, path, progress)
	case status == http.StatusNotFound && (code == "" || code == "EntryNotFound"):
		return os.WriteFile(path+".absent", nil, 0o600)
	default:
		return h.refusal(response, h.commit, file)
	}
	to, err := os.OpenFile(partial, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.MultiWriter(io.NewOffsetWriter(to, m.done), m), response.Body)
	if m.finish(); err == nil && m.done < m.total {
		err = io.ErrUnexpectedEOF
	}
	if err == nil {
		err = cmp.Or(to.Truncate(m.done), to.Sync())
	}
	if err := cmp.Or(err, to.Close()); err != nil {
		return fmt.Errorf("%w; run again to resume", err)
	}
	return os.Rename(partial, path)
}
