package launcher

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
)

// secretVariable holds what the ranks of a job know each other by, whatever the launcher.
const secretVariable = "FUSEGRAPH_JOB_SECRET"

const (
	leastSecret = 16
	makeSecret  = "give every rank the same " + secretVariable + ", as with `export " + secretVariable + "=$(openssl rand -hex 16)` before the launcher"
)

// secret is the one that the job was given, or else, if all its ranks are on this host, the user's own.
func (j *Job) secret(host string) ([]byte, error) {
	switch given := j.getenv(secretVariable); {
	case len(given) >= leastSecret:
		return []byte(given), nil
	case given != "":
		return nil, fmt.Errorf("%s has fewer than %d characters, so it could be guessed: %s", secretVariable, leastSecret, makeSecret)
	case j.hosts == several, j.hosts == unknown && !isLoopback(host):
		return nil, fmt.Errorf("a job on several hosts needs a secret, and %s supplies none: %s", j.Launcher, makeSecret)
	}
	folders := []string{os.TempDir()}
	if cache, err := os.UserCacheDir(); err == nil { // another user may have taken the name in the first
		folders = append(folders, cache)
	}
	var failures error
	for _, folder := range folders {
		secret, err := privateSecret(filepath.Join(folder, fmt.Sprint("fusegraph-", os.Getuid(), ".secret")))
		if err == nil {
			return secret, nil
		}
		failures = errors.Join(failures, err)
	}
	return nil, fmt.Errorf("there is no private place for the job's secret, so %s: %w", makeSecret, failures)
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

// privateSecret reads a file that only this user can, which the first process to need it fills.
func privateSecret(path string) ([]byte, error) {
	file, err := openPrivate(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = createSecret(path); err == nil || errors.Is(err, fs.ErrExist) {
			file, err = openPrivate(path)
		}
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	secret, err := io.ReadAll(file)
	if err == nil && len(secret) < leastSecret {
		err = fmt.Errorf("%s is damaged; delete it", path)
	}
	return secret, err
}

// createSecret links a whole file into place, so that ranks which race all read one.
func createSecret(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "fusegraph-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.WriteString(rand.Text())
	if err = errors.Join(err, draft.Close()); err != nil {
		return err
	}
	return os.Link(draft.Name(), path)
}
