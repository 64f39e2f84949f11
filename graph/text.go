package graph

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// textVersion follows the word "fusegraph" on the first line of the text form.
const textVersion = 1

// String returns the text form, which Parse reads:
//
//	fusegraph 1
//	v0 = input() type=f32[2,3] "x"
//	v1 = softmax(v0) axes=(1) // f32[2,3]
//	return v1
func (g *Graph) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "fusegraph %d\n", textVersion)
	number := map[*Value]int{}
	join := func(values []*Value) string {
		return lists.Join(values, ", ", func(v *Value) string {
			if _, ok := number[v]; !ok {
				number[v] = len(number)
			}
			return "v" + strconv.Itoa(number[v])
		})
	}
	line := func(n *Node) {
		fmt.Fprintf(&b, "%s = %s(%s)%v", join(n.Out), n.Op, join(n.In), *n.Attrs)
		for _, name := range n.Names {
			b.WriteString(" " + strconv.Quote(name))
		}
		if n.Type.DType == 0 {
			b.WriteString(" // " + n.Out[0].Type.String())
		}
		b.WriteByte('\n')
	}
	for _, v := range g.Inputs {
		line(v.Node)
	}
	for _, n := range g.Nodes {
		line(n)
	}
	b.WriteString(strings.TrimSpace("return "+join(g.Outputs)) + "\n")
	return b.String()
}
