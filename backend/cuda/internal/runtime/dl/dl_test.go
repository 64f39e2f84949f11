//go:build linux && (amd64 || arm64) && !nocuda

package dl

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"
)

func TestCall(t *testing.T) {
	spec := Spec{Title: "libc", Files: []string{"libc.so.6"}, Install: "Reinstall it"}
	lib, err := Open(spec)
	if err != nil {
		t.Skip(err)
	}
	var strchr, missing Func
	if err := lib.Bind(map[string]*Func{"strchr": &strchr}); err != nil {
		t.Fatal(err)
	}
	text := CString("fusegraph")
	if got := GoString(strchr.Call(uintptr(unsafe.Pointer(text)), 'g')); got != "graph" || *text != 'f' {
		t.Errorf("strchr gave %q", got)
	}
	spec.Accept = func(l *Library) error { return l.Bind(map[string]*Func{"no_such_function": &missing}) }
	if _, err := Open(spec); err == nil || !filepath.IsAbs(lib.Path) || !strings.Contains(err.Error(), lib.Path+" is too old") || !strings.Contains(err.Error(), "Reinstall it") {
		t.Errorf("got %v, want the path and the remedy", err)
	}
}

// The files are no libraries, so the error shows that each was found and tried.
func TestSearchKnowsEachKindOfInstall(t *testing.T) {
	root := filepath.Join(t.TempDir(), "odd [name]")
	t.Setenv(pathVariable, root)
	want := []string{"libexample.so.1", "Install it", pathVariable}
	for _, dir := range []string{"lib64", "lib", "targets/x86_64-linux/lib", "nvidia/cu13/lib", "lib/python3.12/site-packages/nvidia/cublas/lib"} {
		path := filepath.Join(root, dir, "libexample.so.1")
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			t.Fatal(err)
		}
		want = append(want, path)
	}
	_, err := Open(Spec{Title: "Example", Files: []string{"libexample.so.1"}, Install: "Install it"})
	for _, part := range want {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want it to name %s", err, part)
		}
	}
}

func TestTheSearchForASystemLibraryStartsNoPython(t *testing.T) {
	defer func(f func() []string) { pythonRoots = f }(pythonRoots)
	for _, system := range []bool{true, false} {
		started := false
		pythonRoots = func() []string { started = true; return nil }
		if _, err := Open(Spec{Files: []string{"libexample.so.1"}, System: system}); err == nil || started == system {
			t.Errorf("System is %t: got %v, and Python started: %t", system, err, started)
		}
	}
}
