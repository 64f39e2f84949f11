// Package dltest builds stand-ins for NVIDIA's libraries.
package dltest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
)

// Build compiles a C file to a shared library of the given name, and returns its
// folder. It skips the test if there is no C compiler or no loader.
func Build(t *testing.T, source, name string, flags ...string) string {
	t.Helper()
	compiler, err := exec.LookPath("cc")
	if err == nil {
		_, err = os.Stat(source)
	}
	if err == nil {
		_, err = dl.Open(dl.Spec{Title: "libc", Files: []string{"libc.so.6"}})
	}
	if err != nil {
		t.Skip(err)
	}
	dir := t.TempDir()
	flags = append([]string{"-shared", "-fPIC", "-o", filepath.Join(dir, name), source}, flags...)
	if out, err := exec.CommandContext(t.Context(), compiler, flags...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return dir
}
