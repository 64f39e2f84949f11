package graph

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// field is the text form of one attribute.
type field struct {
	name   string
	isSet  func(a *Attrs) bool
	format func(a *Attrs) string
	parse  func(p *parser, a *Attrs)
}

func formatFloat(x float64) string { return strconv.FormatFloat(x, 'g', -1, 64) }

func tuple[T int | int64 | float64](values []T, format func(T) string) string {
	return "(" + lists.Join(values, ",", format) + ")"
}

func intField(name string, at func(*Attrs) *int) field {
	return field{name,
		func(a *Attrs) bool { return *at(a) != 0 },
		func(a *Attrs) string { return strconv.Itoa(*at(a)) },
		func(p *parser, a *Attrs) { *at(a) = p.integer() }}
}

func floatField(name string, at func(*Attrs) *float64) field {
	return field{name,
		func(a *Attrs) bool { return math.Float64bits(*at(a)) != 0 },
		func(a *Attrs) string { return formatFloat(*at(a)) },
		func(p *parser, a *Attrs) { *at(a) = p.number() }}
}

func boolField(name string, at func(*Attrs) *bool) field {
	return field{name,
		func(a *Attrs) bool { return *at(a) },
		func(*Attrs) string { return "true" },
		func(p *parser, a *Attrs) { *at(a) = p.oneOf("false", "true") == 1 }}
}

func intsField(name string, at func(*Attrs) *[]int) field {
	return field{name,
		func(a *Attrs) bool { return len(*at(a)) > 0 },
		func(a *Attrs) string { return tuple(*at(a), strconv.Itoa) },
		func(p *parser, a *Attrs) { *at(a) = list(p, '(', ')', p.integer) }}
}

// fields lists the attributes in the order that they print. It is filled by
// init, since parsing refers back to it.
var fields []field

func init() {
	fields = []field{
		{"type",
			func(a *Attrs) bool { return a.Type.DType != 0 },
			func(a *Attrs) string { return a.Type.String() },
			func(p *parser, a *Attrs) { a.Type = p.tensorType() }},
		intsField("axes", func(a *Attrs) *[]int { return &a.Axes }),
		intsField("start", func(a *Attrs) *[]int { return &a.Start }),
		intsField("step", func(a *Attrs) *[]int { return &a.Step }),
		intsField("part", func(a *Attrs) *[]int { return &a.Part }),
		intField("count", func(a *Attrs) *int { return &a.Count }),
		{"value",
			func(a *Attrs) bool { return math.Float64bits(a.Value) != 0 },
			func(a *Attrs) string { return formatFloat(a.Value) },
			func(p *parser, a *Attrs) {
				p.value = p.literal()
				a.Value = p.value.float
			}},
		{"data", func(a *Attrs) bool { return a.Data != nil }, formatData, parseData},
		{"window", func(a *Attrs) bool { return a.Window != nil }, formatWindow, parseWindow},
		{"extra", func(a *Attrs) bool { return a.Extra != 0 }, formatExtra, parseExtra},
		floatField("p", func(a *Attrs) *float64 { return &a.Drop.P }),
		intField("ordinal", func(a *Attrs) *int { return &a.Drop.Ordinal }),
		boolField("training", func(a *Attrs) *bool { return &a.Drop.Training }),
		boolField("downgrade", func(a *Attrs) *bool { return &a.Drop.Downgrade }),
		{"act", func(a *Attrs) bool { return a.Act != Act{} }, formatAct, parseAct},
		{"stencil", func(a *Attrs) bool { return a.Stencil != Stencil{} }, formatStencil, parseStencil},
		intField("ranks", func(a *Attrs) *int { return &a.Comm.Ranks }),
		intField("order", func(a *Attrs) *int { return &a.Comm.Order }),
		intField("shift", func(a *Attrs) *int { return &a.Comm.Shift }),
		boolField("max", func(a *Attrs) *bool { return &a.Comm.Max }),
		{"format",
			func(a *Attrs) bool { return a.Format != 0 },
			func(a *Attrs) string { return a.Format.String() },
			func(p *parser, a *Attrs) { a.Format = E4M3 + DType(p.oneOf("e4m3", "e5m2")) }},
		boolField("round_down", func(a *Attrs) *bool { return &a.RoundDown }),
		boolField("strict", func(a *Attrs) *bool { return &a.Strict }),
		{"host",
			func(a *Attrs) bool { return a.Host != nil },
			func(a *Attrs) string { return strconv.Quote(a.Host.Name()) },
			func(p *parser, _ *Attrs) { p.fail("a host op is Go code, which text cannot hold") }},
	}
}

// String lists the attributes that are set, each after a space, as in " window=(1023,0)".
func (a Attrs) String() string {
	var b strings.Builder
	for _, f := range fields {
		if f.isSet(&a) {
			b.WriteString(" " + f.name + "=" + f.format(&a))
		}
	}
	return b.String()
}

// only checks that no attribute is set but the named ones.
func (a *Attrs) only(names string) error {
	if a == &noAttrs {
		return nil
	}
	for i := range fields {
		if f := &fields[i]; f.isSet(a) && names != f.name && !slices.Contains(strings.Fields(names), f.name) {
			return fmt.Errorf("takes no attribute %q", f.name)
		}
	}
	return nil
}

func formatData(a *Attrs) string {
	if a.Type.DType == I64 {
		return tuple(mem.As[int64](a.Data), func(x int64) string { return strconv.FormatInt(x, 10) })
	}
	return tuple(Tensor{a.Type, a.Data}.Float64s(), formatFloat)
}

func parseData(p *parser, a *Attrs) {
	values := list(p, '(', ')', p.literal)
	if a.Type.check() != nil || len(values) != a.Type.Len() {
		p.fail(fmt.Sprintf("want a type of %d elements before the data", len(values)))
	}
	t, err := constant(a.Type, values...)
	if err != nil {
		p.fail(err.Error())
	}
	a.Data = t.Bytes
}

func formatWindow(a *Attrs) string {
	if w := a.Window; w.Offset != 0 {
		return tuple([]int{w.Left, w.Right, w.Offset}, strconv.Itoa)
	}
	return tuple([]int{a.Window.Left, a.Window.Right}, strconv.Itoa)
}

func parseWindow(p *parser, a *Attrs) {
	w := list(p, '(', ')', p.integer)
	if len(w) != 2 && len(w) != 3 {
		p.fail("want (left,right) or (left,right,offset)")
	}
	w = append(w, 0)
	a.Window = &Window{w[0], w[1], w[2]}
}

var extraNames = []string{"padded", "packed", "bottom_right", "sinks", "scored", "sloped", "mask_grad"}

func formatExtra(a *Attrs) string {
	var names []string
	for bit, name := range extraNames {
		if a.Extra&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return "(" + strings.Join(names, ",") + ")"
}

func parseExtra(p *parser, a *Attrs) {
	for _, bit := range list(p, '(', ')', func() int { return p.oneOf(slices.Clone(extraNames)...) }) {
		a.Extra |= 1 << bit
	}
}

func formatAct(a *Attrs) string {
	if a.Act == a.Act.Kind.Standard() {
		return string(a.Act.Kind)
	}
	return string(a.Act.Kind) + tuple([]float64{a.Act.Outer, a.Act.Inner, a.Act.Cubic}, formatFloat)
}

func parseAct(p *parser, a *Attrs) {
	a.Act = ActKind(p.word()).Standard()
	if p.token != '(' {
		return
	}
	c := list(p, '(', ')', p.number)
	if len(c) != 3 {
		p.fail("want the constants (outer,inner,cubic)")
	}
	a.Act.Outer, a.Act.Inner, a.Act.Cubic = c[0], c[1], c[2]
}

func (s *Stencil) pairs() []*[2]int {
	return []*[2]int{&s.Size, &s.Stride, &s.Dilation, &s.Before, &s.After}
}

func formatStencil(a *Attrs) string {
	return lists.Join(a.Stencil.pairs(), "", func(pair *[2]int) string { return tuple(pair[:], strconv.Itoa) })
}

func parseStencil(p *parser, a *Attrs) {
	for _, pair := range a.Stencil.pairs() {
		values := list(p, '(', ')', p.integer)
		if len(values) != 2 {
			p.fail("want (height,width) pairs of size, stride, dilation, padding before and padding after")
		}
		*pair = [2]int(values)
	}
}
