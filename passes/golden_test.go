package passes

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/tools/txtar"

	"github.com/fusegraph/fusegraph/graph"
)

var update = flag.Bool("update", false, "rewrite the want section of each golden file")

// TestGolden runs the files in testdata. Their sections are:
//
//	in       the graph
//	values   lines of "name: numbers" or "name: unbound"; these inputs get no gradient, the others are random
//	without  rules to turn off
//	want     the remarks, the guarded inputs and the optimized graph
//
// Values and gradients are checked first, so -update cannot bless a wrong rewrite.
func TestGolden(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txtar")
	if err != nil || len(files) == 0 {
		t.Fatalf("no golden files: %v", err)
	}
	for _, file := range files {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txtar"), func(t *testing.T) {
			archive, err := txtar.ParseFile(file)
			if err != nil {
				t.Fatal(err)
			}
			sections := map[string]string{}
			for _, f := range archive.Files {
				sections[f.Name] = string(f.Data)
			}
			p := parse(t, sections["in"], sections["values"])
			got := describe(p, p.check(t, 1e-6, strings.Fields(sections["without"])...))
			if *update {
				archive.Files[len(archive.Files)-1] = txtar.File{Name: "want", Data: []byte(got)}
				if err := os.WriteFile(file, txtar.Format(archive), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if got != sections["want"] {
				t.Errorf("got:\n%s\nwant:\n%s", got, sections["want"])
			}
		})
	}
}

func parse(t *testing.T, text, values string) program {
	t.Helper()
	g, err := graph.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	p := program{Graph: g, fixed: map[int]bool{}, unbound: map[int]bool{}}
	for i, v := range g.Inputs {
		p.inputs = append(p.inputs, noise(i, v.Len()))
	}
	for line := range strings.Lines(values) {
		name, numbers, _ := strings.Cut(strings.TrimSpace(line), ": ")
		i := slices.IndexFunc(g.Inputs, func(v *graph.Value) bool { return slices.Contains(v.Node.Names, name) })
		if i < 0 {
			t.Fatalf("there is no input %q", name)
		}
		if p.fixed[i] = true; numbers == "unbound" {
			p.unbound[i] = true
			continue
		}
		fields := strings.Fields(numbers)
		for j := range p.inputs[i] { // a short list repeats
			if p.inputs[i][j], err = strconv.ParseFloat(fields[j%len(fields)], 64); err != nil {
				t.Fatal(err)
			}
		}
	}
	return p
}

func describe(p program, r *Result) string {
	var b strings.Builder
	for _, remark := range r.Remarks {
		fmt.Fprintln(&b, remark)
	}
	for _, g := range r.Guards {
		fmt.Fprintf(&b, "guard on %q\n", p.Inputs[g.Input].Node.Names[0])
	}
	text := r.Graph.String()
	if text == p.String() {
		return b.String() + "unchanged\n"
	}
	lines := slices.Collect(strings.Lines(text))
	return b.String() + strings.Join(lines[1+len(p.Inputs):], "")
}
