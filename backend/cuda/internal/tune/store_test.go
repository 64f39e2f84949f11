package tune

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// journal collects reports.
type journal struct{ strings.Builder }

func (j *journal) report(format string, args ...any) { fmt.Fprintf(j, format+"\n", args...) }

func TestWritersKeepEachOthersResults(t *testing.T) {
	const writers, each = 8, 10
	path := filepath.Join(t.TempDir(), fileName)
	var wg sync.WaitGroup
	for w := range writers {
		wg.Go(func() {
			for i := range each {
				openStore(path, t.Errorf).put(fmt.Sprint(w, "/", i), result{"choice", float64(i)})
			}
		})
	}
	wg.Wait()
	if got := openStore(path, t.Errorf).results; len(got) != writers*each || got["3/7"] != (result{"choice", 7}) {
		t.Errorf("the file holds %d results, want %d: %v", len(got), writers*each, got)
	}
}

func TestUnusableFileIsReportedAndIgnored(t *testing.T) {
	for contents, want := range map[string]string{
		``: "damaged",
		`{"format": "fusegraph tuning", "version": 1, "results": {"k": {"cho`:             "damaged",
		`{"format": "other", "version": 1, "results": {"k": {"choice": "x"}}}`:            "not a fusegraph tuning file",
		`{"format": "fusegraph tuning", "version": 1}`:                                    "not a fusegraph tuning file",
		`{"format": "fusegraph tuning", "version": 2, "results": {"k": {"choice": "x"}}}`: "version 2",
	} {
		path := filepath.Join(t.TempDir(), fileName)
		if err := os.WriteFile(path, []byte(contents), 0o600); err != nil {
			t.Fatal(err)
		}
		var j journal
		s := openStore(path, j.report)
		if len(s.results) != 0 || !strings.Contains(j.String(), want) || !strings.Contains(j.String(), path) {
			t.Errorf("%s: read %v and reported %q, want nothing and %q", contents, s.results, j.String(), want)
		}
		s.put("new", result{Choice: "y"})
		if got := openStore(path, t.Errorf).results; len(got) != 1 {
			t.Errorf("%s: after tuning the file holds %v", contents, got)
		}
	}
}

func TestResultsOutliveAFailedWrite(t *testing.T) {
	var j journal
	s := openStore(filepath.Join(t.TempDir(), "missing", fileName), j.report)
	s.put("k", result{Choice: "x"})
	if s.results["k"].Choice != "x" || !strings.Contains(j.String(), "only for this process") {
		t.Errorf("holds %v and reported %q", s.results, j.String())
	}
}

// Every release must read this file, and find the result under the same key.
const version1 = "testdata/version1.json"

func TestVersion1StillOpens(t *testing.T) {
	key, _ := keyOf(plantest.DenseMatMul(graph.BF16, 1000, 512, 1024))
	results := openStore(version1, t.Errorf).results
	if got := results["NVIDIA H100 80GB HBM3, 132 SMs: "+key]; got != (result{"64x64-alone-cluster1x2x1-stages8", 8.25}) {
		t.Errorf("got %v for %q from %v", got, key, results)
	}
}

// Whatever the file holds, it is either read or reported, and the next result is kept with those that were read.
func FuzzTuningFile(f *testing.F) {
	sound, err := os.ReadFile(version1)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(sound)
	f.Add([]byte(`{"format": "fusegraph tuning", "version": 1, "results": {"": null}}`))
	path := filepath.Join(f.TempDir(), fileName)
	f.Fuzz(func(t *testing.T, contents []byte) {
		if err := os.WriteFile(path, contents, 0o600); err != nil {
			t.Fatal(err)
		}
		var j journal
		s := openStore(path, j.report)
		if j.Len() > 0 && len(s.results) > 0 {
			t.Errorf("read %v from a file that was reported: %s", s.results, j.String())
		}
		s.put("new", result{"choice", 1})
		if got := openStore(path, t.Errorf).results; !maps.Equal(got, s.results) {
			t.Errorf("the file holds %v, want %v", got, s.results)
		}
	})
}
