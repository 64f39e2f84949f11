package tests

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/report"
	"github.com/fusegraph/fusegraph/nn"
)

// b1 is the benchmark's larger model.
var b1 = dims{batch: 2, length: 4096, heads: 16, kvHeads: 4, head: 128, ffn: 8192, window: 1023, layers: 2, dropout: 0.1}

// explainOnMesh plans a model for H100s, with all that can be resident.
func explainOnMesh(t *testing.T, d dims, train bool, l layout, p fusegraph.Precision, opts ...fusegraph.Option) *fusegraph.Report {
	m := (&transformer{net: newNet(tensor.Float32), shapesOnly: true}).buildOnSequences(d, train)
	resident := append(G.Nodes{m.x, m.y}, m.weights...)
	opts = append(opts, fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(p), fusegraph.WithResident(resident...))
	return explain(t, m.ExprGraph, append(opts, l.options(m)...)...)
}

func stepsNamed(d report.Document, part string) (count int) {
	for _, s := range d.Steps {
		if strings.Contains(s.Name, part) {
			count++
		}
	}
	return count
}

func TestCollectivesOfALayer(t *testing.T) {
	for _, c := range []struct {
		layout
		train bool
		want  [4]int // all_reduce, all_gather, reduce_scatter and exchange
	}{
		{layout{dp: 2}, false, [4]int{}},
		{layout{dp: 2}, true, [4]int{1 + weightsPerLayer}},
		{layout{dp: 2, stored: true}, true, [4]int{5, 5, 5}},
		{layout{tp: 4}, false, [4]int{2}},
		{layout{tp: 4}, true, [4]int{4}},
		{layout{tp: 8}, false, [4]int{2, 2}}, // two ranks share each KV head
		{layout{tp: 4, scattered: true}, false, [4]int{0, 2, 2}},
		{layout{sp: 4}, false, [4]int{3: 2}},
		{layout{sp: 8}, true, [4]int{1 + weightsPerLayer, 0, 0, 8}},
		{layout{dp: 2, sp: 2, tp: 2}, false, [4]int{2, 0, 0, 2}},
	} {
		t.Run(fmt.Sprint(c.layout, " ", c.train), func(t *testing.T) {
			d := b1
			d.layers = 1
			r := explainOnMesh(t, d, c.train, c.layout, fusegraph.BF16)
			if got := [4]int{r.Count("all_reduce"), r.Count("all_gather"), r.Count("reduce_scatter"), r.Count("exchange")}; got != c.want {
				t.Errorf("got %v collectives, want %v:\n%v", got, c.want, r)
			}
			if doc := documentOf(t, r); stepsNamed(doc, "dual_gemm_glu") != 1 || stepsNamed(doc, "attention") == 0 || !c.train && stepsNamed(doc, "residual_dropout_bias") != 2 {
				t.Errorf("a fusion is lost:\n%s", r.Plan())
			}
		})
	}
}

func TestMaximaOfEachScaling(t *testing.T) {
	d := b1
	d.layers = 1
	// A layer casts 5 gradients, with one scale each for a weight's gradient. Every other scale is of a row, which lies on one rank.
	for scaling, want := range map[fusegraph.Scaling]int{fusegraph.CurrentScaling: 5, fusegraph.MXFP8: 0} {
		r := explainOnMesh(t, d, true, layout{dp: 2}, fusegraph.FP8, fusegraph.WithScaling(scaling))
		if got := strings.Count(r.String(), "takes the maximum"); got != want {
			t.Errorf("%v: got %d all-reduces of maxima, want %d:\n%v", scaling, got, want, r)
		}
	}
}

func TestGradientsAreSummedDuringTheBackwardPass(t *testing.T) {
	doc := documentOf(t, explainOnMesh(t, b1, true, layout{dp: 2}, fusegraph.BF16))
	last := len(doc.Steps) - 1
	for !strings.Contains(doc.Steps[last].Name, "matmul") {
		last--
	}
	late := 0
	for _, c := range doc.Mesh.Collectives {
		if c.Step > last {
			late += c.SentBytes
		}
	}
	if late > doc.Mesh.SentBytes/10 {
		t.Errorf("%d of %d bytes are sent after the last matmul", late, doc.Mesh.SentBytes)
	}
}

func TestCommunicationOfB1(t *testing.T) {
	page, err := os.ReadFile("../docs/internals/sharding.md")
	check(t, err)
	for _, l := range []layout{
		{dp: 8}, {dp: 8, stored: true}, {dp: 2, tp: 4}, {dp: 1, tp: 8}, {dp: 2, sp: 4},
		{dp: 64}, {dp: 64, stored: true}, {dp: 16, tp: 4}, {dp: 16, sp: 4}, {dp: 4, sp: 4, tp: 4},
	} {
		d := b1
		d.batch *= l.dp
		row := fmt.Sprintf("| %d | `%v` | %d |", l.ranks(), l, d.batch)
		for _, run := range []struct {
			train     bool
			precision fusegraph.Precision
		}{{false, fusegraph.BF16}, {true, fusegraph.BF16}, {true, fusegraph.FP8}} {
			total := regexp.MustCompile(`(\d+) collectives, in which a rank sends (\S+) MiB`).FindStringSubmatch(explainOnMesh(t, d, run.train, l, run.precision).String())
			row += fmt.Sprintf(" %s (%s) |", total[2], total[1])
		}
		if t.Log(row); !strings.Contains(string(page), row) {
			t.Error("docs/internals/sharding.md lacks that row")
		}
	}
}

func TestReportShowsSpecsAndCauses(t *testing.T) {
	n := newNet(tensor.Float32)
	x, w := n.unbound("<b>x</b>", 4, 6), n.unbound("w", 6, 8)
	G.WithName("y")(must(G.Mul(x, w)))
	r := explain(t, n.ExprGraph, onCPU, fusegraph.WithNaNWatch(), fusegraph.WithMeshAxis("<i>dp</i>", 2), fusegraph.WithMeshAxis("tp", 3), fusegraph.WithSharding(x, "<i>dp</i>", "tp"))
	for _, line := range []string{
		"mesh: <i>dp</i>=2 tp=3\n", `sharded input: f32[6,8] as (tp,-) ["w"]`, `sharded matmul: f32[4,8] as (<i>dp</i>,-) ["y"]`,
		`all_reduce over tp: 64 bytes of f32: matmul sums over a sharded axis ["y"]`,
		`all_gather over <i>dp</i>: 128 bytes of f32: f32[4,8] is (<i>dp</i>,-), and an output is wanted as (-,-) ["y"]`,
	} {
		if !strings.Contains(r.String(), line) {
			t.Errorf("the report lacks %q:\n%v", line, r)
		}
	}
	doc := documentOf(t, r)
	if c := doc.Mesh.Collectives[0]; c.SentBytes != 2*(64-64/3) || doc.Steps[c.Step].Name != "all_reduce" ||
		!slices.ContainsFunc(doc.After, func(n report.Node) bool { return slices.Equal(n.Specs, []string{"(tp,-)"}) }) {
		t.Errorf("the document has %+v and %+v", doc.Mesh, doc.After)
	}
	shown := browsed(t, r, "Mesh")
	if !strings.Contains(shown, "matmul sums over a sharded axis") || !strings.Contains(shown, "(&lt;i&gt;dp&lt;/i&gt;,tp)") || strings.Contains(shown, "<i>") || strings.Contains(shown, "<b>x") {
		t.Errorf("the page shows %s", shown)
	}
}

func TestSpecsOfQuantizedTensors(t *testing.T) {
	for _, c := range []struct {
		scaling     nn.Scaling
		flattenAxis int
		want        []string // the outputs that are sharded
		maxima      int
	}{
		{nn.CurrentScaling{}, -1, []string{"f32[64,32,64] as (dp,-,tp)", "f32[64,64,32] as (tp,dp,-)"}, 1},
		{nn.CurrentScaling{}, -2, []string{"f32[64,32,64] as (dp,-,tp)", "f32[32,64,64] as (-,tp,dp)"}, 1},
		{nn.BlockScaling{}, -1, []string{"f32[64,32,64] as (dp,-,tp)", "f32[64,32,2] as (dp,-,tp)", "f32[64,32,64] as (dp,-,tp)", "f32[64,1,64] as (dp,-,tp)"}, 0},
		{nn.BlockScaling{}, 1, []string{"f32[64,32,64] as (dp,-,tp)", "f32[64,32,2] as (dp,-,tp)", "f32[64,32,64] as (dp,-,tp)", "f32[2,32,64] as (dp,-,tp)"}, 0},
	} {
		results := func(sharded bool) (values []list, r *fusegraph.Report) {
			n := newNet(tensor.Float32)
			x := n.random(1, 64, 32, 64)
			rows, cols, err := nn.Quantize(x, c.flattenAxis, nn.QuantizeOptions{Scaling: c.scaling, Direction: nn.Both})
			check(t, err)
			outputs := G.Nodes{rows.Data, rows.ScaleInv, cols.Data, cols.ScaleInv}
			opts := []fusegraph.Option{onCPU, fusegraph.WithOutputs(outputs...)}
			if sharded {
				opts = append(opts, fusegraph.WithMeshAxis("dp", 2), fusegraph.WithMeshAxis("tp", 2), fusegraph.WithSharding(x, "dp", "", "tp"))
			}
			r = runOnce(t, n.ExprGraph, opts...).Report()
			for _, o := range outputs {
				values = append(values, floats(t, o.Value()))
			}
			return values, r
		}
		want, _ := results(false)
		got, r := results(true)
		wantNear(t, got, want, 0)
		var specs []string
		for line := range strings.Lines(r.String()) {
			if rest, ok := strings.CutPrefix(line, "sharded output: "); ok {
				specs = append(specs, rest[:strings.Index(rest, ")")+1])
			}
		}
		if !slices.Equal(slices.Sorted(slices.Values(specs)), slices.Sorted(slices.Values(c.want))) || r.Count("all_reduce") != c.maxima {
			t.Errorf("%T at axis %d: want the outputs %q and %d all-reduces:\n%v", c.scaling, c.flattenAxis, c.want, c.maxima, r)
		}
	}
}

func TestShardingErrorsNameTheNode(t *testing.T) {
	n := newNet(tensor.Float32)
	x := n.unbound("tokens", 6, 32)
	_, _, err := nn.Quantize(x, -1, nn.QuantizeOptions{Scaling: nn.BlockScaling{}})
	check(t, err)
	for _, c := range []struct{ axes, want []string }{
		{[]string{"tp"}, []string{"tokens", "size 6", `4 ranks of mesh axis "tp"`}},
		{[]string{"", "dp+tp+dp"}, []string{"tokens", `"dp" twice`}},
		{[]string{"dp", "dp"}, []string{"tokens", `"dp" twice`}},
		{[]string{"pp"}, []string{"tokens", `no mesh axis "pp"`, "dp=2 tp=4"}},
		{[]string{"dp+"}, []string{"tokens", `no mesh axis ""`}},
		{[]string{"", "", "dp"}, []string{"tokens", "3 entries", "2 axes"}},
		{[]string{"", "dp"}, []string{"nn.BlockScaling", "(-,dp)", "multiple of 32"}},
	} {
		_, err := fusegraph.Explain(n.ExprGraph, onCPU, fusegraph.WithMeshAxis("dp", 2), fusegraph.WithMeshAxis("tp", 4), fusegraph.WithSharding(x, c.axes...))
		wantError(t, err, c.want...)
	}
}
