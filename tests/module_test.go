package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// The README's program builds in a module of its own, without cgo, and prints what the README says.
func TestReadmeProgramInAnotherModule(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("there is no go command")
	}
	root, err := filepath.Abs("..")
	check(t, err)
	readme, err := os.ReadFile(filepath.Join(root, "README.md"))
	check(t, err)
	_, program, _ := strings.Cut(string(readme), "```go\n")
	program, _, _ = strings.Cut(program, "```")
	_, want, _ := strings.Cut(program, "// prints ")
	want, _, _ = strings.Cut(want, "\n")

	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(program), 0o600))
	var out []byte
	for _, args := range [][]string{
		{"mod", "init", "example.com/user"},
		{"mod", "edit", "-require=github.com/fusegraph/fusegraph@v0.0.0", "-replace=github.com/fusegraph/fusegraph=" + root},
		{"get", "."},
		{"run", "."},
	} {
		cmd := exec.Command("go", args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
		if out, err = cmd.CombinedOutput(); err != nil {
			t.Fatalf("go %v: %v\n%s", args, err, out)
		}
	}
	if got := strings.TrimSpace(string(out)); got != want || want == "" {
		t.Errorf("it printed %q, want %q", got, want)
	}
}
