package frontend_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// opRow is one row of the table in docs/internals/ops.md.
type opRow struct {
	functions             []string
	runs, gradient, stock string
}

func readOpTable(t *testing.T) (rows []opRow) {
	text, err := os.ReadFile("../../docs/internals/ops.md")
	optest.Must(t, err)
	for line := range strings.Lines(string(text)) {
		if cells := strings.Split(line, "|"); len(cells) == 7 && strings.HasPrefix(line, "| `") {
			for i := range cells {
				cells[i] = strings.TrimSpace(strings.ReplaceAll(cells[i], "`", ""))
			}
			rows = append(rows, opRow{strings.Fields(cells[1]), cells[2], cells[3], cells[4]})
		}
	}
	return rows
}

// differentiates reports whether a case checks its function's gradient.
func differentiates(t *testing.T, c optest.Case) bool {
	k := optest.NewKit(G.Float32)
	_, err := c.Build(k)
	optest.Must(t, err)
	return len(k.Variables) > 0 && !c.Flat
}

func TestOpTableMatchesTheCases(t *testing.T) {
	for _, row := range readOpTable(t) {
		got := opRow{row.functions, "native", "no", ""}
		for _, name := range row.functions {
			cases := slices.DeleteFunc(optest.Cases(), func(c optest.Case) bool { return strings.Fields(c.Name)[0] != name })
			if len(cases) == 0 {
				t.Errorf("%s has no case", name)
			}
			for _, c := range cases {
				if c.Host {
					got.runs = "native, host"
				}
				if differentiates(t, c) {
					got.gradient = "yes"
				}
				if c.Stock == optest.WrongValue || c.Stock == optest.Crashes {
					got.stock = "value"
				} else if c.Stock == optest.WrongGradient && got.stock == "" {
					got.stock = "gradient"
				}
			}
		}
		if !reflect.DeepEqual(got, row) {
			t.Errorf("the table says %q, and the cases say %q", row, got)
		}
	}
}

func TestOpTableIsComplete(t *testing.T) {
	add := runtime.FuncForPC(reflect.ValueOf(G.Add).Pointer())
	file, _ := add.FileLine(add.Entry())
	if !filepath.IsAbs(file) {
		t.Skip("built with -trimpath, so Gorgonia's source cannot be found")
	}
	known := strings.Fields(`ApplyOp ApplyOpWithName Backpropagate Grad Must NewConstant NewMatrix NewScalar NewTensor
		NewUniqueNode NewVector NodeFromAny NodesFromInputs Read Set Sort UnstableSort`) // these are not ops
	for _, row := range readOpTable(t) {
		known = append(known, row.functions...)
	}
	root, _ := filepath.Glob(filepath.Join(filepath.Dir(file), "*.go"))
	nnops, _ := filepath.Glob(filepath.Join(filepath.Dir(file), "ops", "nn", "*.go"))
	found := 0
	for _, path := range slices.Concat(root, nnops) {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		source, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		optest.Must(t, err)
		for _, decl := range source.Decls {
			if f, ok := decl.(*ast.FuncDecl); ok && f.Recv == nil && f.Name.IsExported() && returnsNodes(f) {
				if found++; !slices.Contains(known, f.Name.Name) {
					t.Errorf("%s is not in the table", f.Name)
				}
			}
		}
	}
	if found < len(known) {
		t.Errorf("Gorgonia has %d such functions, and the table has %d", found, len(known))
	}
}

func returnsNodes(f *ast.FuncDecl) bool {
	return f.Type.Results != nil && slices.Contains([]string{"*Node", "Nodes", "*G.Node"}, types.ExprString(f.Type.Results.List[0].Type))
}
