package nvrtc

import (
	"bytes"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/internal/base/diskcache"
)

func needCompiler(t *testing.T) {
	t.Helper()
	if err := Available(""); err != nil && os.Getenv("FUSEGRAPH_REQUIRE_NVRTC") == "1" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip(err)
	}
}

func TestDamagedEntriesAreRebuilt(t *testing.T) {
	needCompiler(t)
	dir := t.TempDir()
	disk := cache{&diskcache.Cache{Dir: dir, Limit: 1 << 20}}
	compile := func() *Binary {
		b, err := compileCached(disk, "sm_80", `extern "C" __global__ void k(int* p) { *p = 1; }`)
		if err != nil {
			t.Fatal(err)
		}
		return b
	}
	want := compile()
	entries, err := os.ReadDir(dir)
	if err != nil || len(entries) != 1 {
		t.Fatalf("the cache holds %v, %v; want one entry", entries, err)
	}
	name, id := entries[0].Name(), diskcache.Key{}
	if _, err := hex.Decode(id[:], []byte(name)); err != nil {
		t.Fatal(err)
	}
	disk.write(id, &Binary{Cubin: []byte("planted"), Log: "log"})
	if got := compile(); string(got.Cubin) != "planted" || got.Log != "log" {
		t.Error("a sound entry was not used")
	}
	for how, damage := range map[string]func([]byte) []byte{
		"emptied":   func([]byte) []byte { return nil },
		"truncated": func(b []byte) []byte { return b[:len(b)-1] },
		"flipped":   func(b []byte) []byte { b[len(b)/2] ^= 1; return b },
	} {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(dir, name), damage(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if !bytes.Equal(compile().Cubin, want.Cubin) || disk.read(id) == nil {
			t.Errorf("an entry that was %s was not rebuilt", how)
		}
	}
}

func TestKeyCoversEveryInput(t *testing.T) {
	keys := map[diskcache.Key]bool{
		key("13.0", []string{"a", "b"}, []header{{"h", "text"}}, "source"):  true,
		key("12.9", []string{"a", "b"}, []header{{"h", "text"}}, "source"):  true,
		key("13.0", []string{"ab", ""}, []header{{"h", "text"}}, "source"):  true,
		key("13.0", []string{"a", "b"}, []header{{"h", "other"}}, "source"): true,
		key("13.0", []string{"a", "b"}, []header{{"h", "text"}}, "other"):   true,
	}
	if len(keys) != 5 {
		t.Error("different compilations share a key")
	}
	headers := included("#include \"common/philox.cuh\"\n#include \"common/philox.cuh\"", nil)
	if len(headers) != 2 || headers[1].name != "common/types.cuh" {
		t.Errorf("found %d headers, want common/philox.cuh and the common/types.cuh that it includes", len(headers))
	}
}

func TestUnwritableCacheFailsNothing(t *testing.T) {
	needCompiler(t)
	gone := cache{&diskcache.Cache{Dir: filepath.Join(t.TempDir(), "gone"), Limit: 1 << 20}}
	if b, err := compileCached(gone, "sm_80", `extern "C" __global__ void k() {}`); err != nil || len(b.Cubin) == 0 {
		t.Errorf("got %v, want a binary", err)
	}
}

func TestFailureCarriesTheLog(t *testing.T) {
	needCompiler(t)
	if _, err := Compile("sm_80", "int x = undeclared_name;"); err == nil || !strings.Contains(err.Error(), "undeclared_name") {
		t.Errorf("got %v, want the compiler's message", err)
	}
}

func TestSpillsAreReported(t *testing.T) {
	needCompiler(t)
	// 1024 threads have 64 registers each, and the barrier keeps 100 values alive.
	b, err := Compile("sm_80", `extern "C" __global__ void __launch_bounds__(1024, 1) k(volatile float* p) {
  float x[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) x[i] = p[i + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 100; ++i) p[i] = x[99 - i];
}`)
	if err != nil {
		t.Fatal(err)
	}
	if b.SpillBytes() == 0 || b.StackBytes() == 0 || b.Registers() == 0 {
		t.Errorf("no spill was read from the log:\n%s", b.Log)
	}
}
