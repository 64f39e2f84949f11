//go:build linux

package diskcache

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fresh(t *testing.T) *Cache {
	t.Setenv("FUSEGRAPH_CACHE", t.TempDir())
	t.Setenv("FUSEGRAPH_CACHE_MIB", "1")
	c, err := Open()
	must(t, err)
	return c
}

func content(i byte) []byte { return bytes.Repeat([]byte{i}, 50<<10) }

func TestSettings(t *testing.T) {
	c := fresh(t)
	must(t, os.Chmod(c.Dir, 0o777))
	if _, err := Open(); err == nil {
		t.Error("a folder that anyone can write to was accepted")
	}
	must(t, os.Chmod(c.Dir, 0o700))
	t.Setenv("FUSEGRAPH_CACHE_MIB", "1 GB")
	if _, err := Open(); err == nil {
		t.Error("a limit that is no number was accepted")
	}
	t.Setenv("FUSEGRAPH_CACHE", "off")
	if c, err := Open(); c != nil || err != nil {
		t.Errorf("got %v, %v for a cache that is off", c, err)
	}
}

func TestSizeIsBoundedAndUseIsRemembered(t *testing.T) {
	c := fresh(t)
	foreign, old, young := filepath.Join(c.Dir, "notes.txt"), filepath.Join(c.Dir, partialPrefix+"1"), filepath.Join(c.Dir, partialPrefix+"2")
	for _, path := range []string{foreign, old, young} {
		must(t, os.WriteFile(path, nil, 0o600))
	}
	past := time.Now().Add(-2 * abandonedAfter)
	must(t, os.Chtimes(old, past, past))
	for i := range byte(60) {
		must(t, c.Put(Key{i}, content(i)))
		must(t, os.Chtimes(c.path(Key{i}), past, past.Add(time.Duration(i)*time.Second)))
		if _, ok := c.Get(Key{0}); !ok {
			t.Fatalf("the entry in use was evicted by entry %d", i)
		}
		if _, size, err := c.Usage(); err != nil || size > c.Limit {
			t.Fatalf("the cache holds %d bytes of %d: %v", size, c.Limit, err)
		}
	}
	for path, want := range map[string]bool{foreign: true, young: true, old: false, c.path(Key{1}): false, c.path(Key{50}): true} {
		if _, err := os.Stat(path); (err == nil) != want {
			t.Errorf("%s: want it to exist: %v, got %v", path, want, err)
		}
	}
}

func FuzzDamagedEntry(f *testing.F) {
	sound := append(checksum(Key{1}, []byte("data")), "data"...)
	for _, seed := range [][]byte{nil, sound, sound[:len(sound)-1], append(checksum(Key{2}, []byte("data")), "data"...)} {
		f.Add(seed)
	}
	c := &Cache{Dir: f.TempDir(), Limit: 1 << 20}
	f.Fuzz(func(t *testing.T, file []byte) {
		must(t, os.WriteFile(c.path(Key{1}), file, 0o600))
		if data, ok := c.Get(Key{1}); ok != bytes.Equal(file, sound) {
			t.Errorf("got %q, %v", data, ok)
		}
	})
}

// asChild runs the calling test again in another process, with a role.
func asChild(t *testing.T, role string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "DISKCACHE_ROLE="+role)
	return cmd
}

// Two processes write the same entries over and over, and are killed at it.
func TestWritersAndKilledWritersLeaveWholeEntries(t *testing.T) {
	const entries = 4
	if os.Getenv("DISKCACHE_ROLE") == "writer" {
		c, err := Open()
		must(t, err)
		for i := range 1 << 16 {
			must(t, c.Put(Key{byte(i % entries)}, content(byte(i%entries))))
			if i == entries {
				fmt.Println("filled")
			}
		}
		return
	}
	c := fresh(t)
	check := func() {
		for i := range byte(entries) {
			if data, ok := c.Get(Key{i}); !ok || !bytes.Equal(data, content(i)) {
				t.Fatalf("entry %d is not whole", i)
			}
		}
	}
	writers := []*exec.Cmd{asChild(t, "writer"), asChild(t, "writer")}
	for _, w := range writers {
		out, err := w.StdoutPipe()
		must(t, err)
		must(t, w.Start())
		_, err = bufio.NewReader(out).ReadString('\n')
		must(t, err)
	}
	for _, w := range writers {
		for range 50 {
			check()
		}
		must(t, w.Process.Kill())
		_ = w.Wait() // reports the kill
	}
	check()
}

// A limit on the size of files fails a write halfway, as a full disk does.
func TestFullDiskLeavesNothingBehind(t *testing.T) {
	if os.Getenv("DISKCACHE_ROLE") == "" {
		fresh(t)
		if out, err := asChild(t, "limited").CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		return
	}
	c, err := Open()
	must(t, err)
	must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1000, Max: 1000}))
	if c.Put(Key{1}, content(1)) == nil {
		t.Error("the write did not fail")
	}
	if files, err := os.ReadDir(c.Dir); err != nil || len(files) > 0 {
		t.Errorf("the folder holds %v: %v", files, err)
	}
}
