package report

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/passes"
)

// fills gives each fusion the hue that page.css gives it.
var fills = map[string]string{
	string(graph.Attention): "#cfe2ff", string(graph.DualGemmGLU): "#cdeedd", string(graph.ResidualDropoutBias): "#e6dafc",
}

const (
	otherFill = "#d3eef2"
	missLine  = "#c2410c"
)

// WriteDOT draws the graphs before and after, side by side.
func (s *Subject) WriteDOT(w io.Writer) error {
	d, out := s.graphs(), bufio.NewWriter(w)
	// The limits keep dot from spending minutes on placing a deep model's nodes.
	fmt.Fprint(out, `digraph fusegraph {
  graph [fontname="Helvetica", color="#c8ccd4", ranksep=0.3, nslimit=2, mclimit=0.5];
  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", fillcolor=white, color="#7a8190"];
  edge [color="#7a8190", arrowsize=0.6];
`)
	d.cluster(out, "before", d.Before)
	d.notes(out)
	fmt.Fprintln(out, "  }")
	d.cluster(out, "after", d.After)
	fmt.Fprintln(out, "  }\n}")
	return out.Flush()
}

// cluster opens a subgraph and fills it. Its nodes are named by its initial.
func (d *Document) cluster(w io.Writer, title string, nodes []Node) {
	fmt.Fprintf(w, "  subgraph cluster_%s {\n    label=%q;\n", title, title)
	for i, n := range nodes {
		lines := []string{strings.TrimSpace(string(n.Op) + " " + n.Attrs), strings.Join(n.Types, " ")}
		if len(n.Names) > 0 {
			lines = append(lines, n.Names[len(n.Names)-1])
		}
		fmt.Fprintf(w, "    %c%d [label=%s%s];\n", title[0], i, label(lines), d.style(n))
		for _, in := range n.In {
			fmt.Fprintf(w, "    %c%d -> %c%d;\n", title[0], in, title[0], i)
		}
	}
}

func (d *Document) style(n Node) (attrs string) {
	if f := d.fusion(n); f >= 0 {
		attrs = fmt.Sprintf(", fillcolor=%q", cmp.Or(fills[d.Remarks[f].Rule], otherFill))
	}
	if n.Output {
		attrs += ", peripheries=2"
	}
	for _, r := range n.Remarks {
		if d.Remarks[r].Kind != passes.Fused {
			return attrs + fmt.Sprintf(", color=%q, penwidth=2", missLine)
		}
	}
	return attrs
}

// notes ties each near miss, and each fusion that is split, to the last node that it covers.
func (d *Document) notes(w io.Writer) {
	last := map[int]int{}
	for i, n := range d.Before {
		for _, r := range n.Remarks {
			last[r] = i
		}
	}
	for i, r := range d.Remarks {
		if r = r.outcome(); r.Kind == passes.Fused {
			continue
		}
		lines := append([]string{r.Rule + ": " + string(r.Kind), r.Detail}, r.Names...)
		fmt.Fprintf(w, "    miss%d [shape=note, style=filled, fillcolor=\"#ffedd5\", color=%q, label=%s];\n", i, missLine, label(lines))
		if node, ok := last[i]; ok {
			fmt.Fprintf(w, "    b%d -> miss%d [style=dashed, arrowhead=none, color=%q];\n", node, i, missLine)
		}
	}
}

// label quotes lines so that Graphviz shows them as they are. It would read a
// backslash as an escape and an ampersand as an entity, and it limits the
// length of a string, so long lines are cut and the pieces are joined by +.
func label(lines []string) string {
	const longest = 160
	return lists.Join(lines, " + ", func(line string) string {
		var b strings.Builder
		for k, r := range []rune(line) {
			if k == longest {
				b.WriteRune('…')
				break
			}
			if unicode.IsGraphic(r) {
				b.WriteRune(r)
			} else {
				b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
			}
		}
		return `"` + dotEscapes.Replace(b.String()) + `\n"`
	})
}

var dotEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;")
