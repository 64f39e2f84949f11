package engine

import (
	"cmp"
	"encoding/binary"
	"math"
	"reflect"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// key is all that a plan depends on, but for the names of nodes and the values that its guards check.
type key struct {
	device target.Device
	target plan.Target
	// text spells the rest out. It is no hash, so equal keys never stand for different programs.
	text string
}

// keyOf fails for a program that holds more than plain data, as a host op does, or that is too large to keep.
func keyOf(g *graph.Graph, s *Settings, sig passes.Signature) (key, bool) {
	rest := *s
	rest.Device, rest.Target = nil, nil
	e := encoder{text: make([]byte, 0, 256+32*(len(g.Inputs)+len(g.Nodes)))}
	e.value(reflect.ValueOf(&rest).Elem())
	e.value(reflect.ValueOf(&sig).Elem())
	e.graph(g)
	return key{s.Device, s.Target, string(e.text)}, !e.failed && s.Device != nil
}

// encoder writes values so that different ones of a type give different texts, none the start of another.
type encoder struct {
	text   []byte
	failed bool
}

func (e *encoder) int(x int) { e.text = binary.AppendVarint(e.text, int64(x)) }

func (e *encoder) string(s string) {
	e.int(len(s))
	e.text = append(e.text, s...)
}

func (e *encoder) flag(set bool) bool {
	if e.text = append(e.text, 0); set {
		e.text[len(e.text)-1] = 1
	}
	return set
}

func (e *encoder) graph(g *graph.Graph) {
	var numbers serial.Map[*graph.Value, int]
	count := 0
	define := func(values []*graph.Value) {
		e.int(len(values))
		for _, v := range values {
			count++
			numbers.Set(v, count)
			e.int(int(v.DType))
			e.int(v.Rank())
			for _, size := range v.Shape {
				e.int(size)
			}
		}
	}
	use := func(values []*graph.Value) {
		e.int(len(values))
		for _, v := range values {
			e.int(numbers.Get(v))
		}
	}
	define(g.Inputs)
	e.int(len(g.Nodes))
	written := map[*graph.Attrs]int{} // most nodes share theirs with others
	for _, n := range g.Nodes {
		e.string(string(n.Op))
		e.string(string(n.Origin))
		use(n.In)
		define(n.Out)
		number := written[n.Attrs]
		if e.int(number); number == 0 {
			written[n.Attrs] = len(written) + 1
			e.value(reflect.ValueOf(n.Attrs).Elem())
		}
	}
	use(g.Outputs)
}

// value goes by reflection, so that a field which is added to a struct cannot be forgotten here.
func (e *encoder) value(v reflect.Value) {
	switch v.Kind() {
	case reflect.Bool:
		e.flag(v.Bool())
	case reflect.Int, reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64:
		e.text = binary.AppendVarint(e.text, v.Int())
	case reflect.Uint, reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64:
		e.text = binary.AppendUvarint(e.text, v.Uint())
	case reflect.Float32, reflect.Float64:
		e.text = binary.AppendUvarint(e.text, math.Float64bits(v.Float()))
	case reflect.String:
		e.string(v.String())
	case reflect.Struct:
		for i := range v.NumField() {
			e.value(v.Field(i))
		}
	case reflect.Pointer:
		if e.flag(!v.IsNil()) {
			e.value(v.Elem())
		}
	case reflect.Array:
		e.list(v)
	case reflect.Slice:
		if e.flag(!v.IsNil()) {
			e.list(v)
		}
	case reflect.Map:
		e.table(v)
	default:
		e.failed = e.failed || !v.IsZero()
	}
}

func (e *encoder) list(v reflect.Value) {
	switch e.int(v.Len()); {
	case len(e.text)+v.Len() > mostPlanBytes:
		e.failed = true
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		e.text = append(e.text, v.Bytes()...)
	default:
		for i := range v.Len() {
			e.value(v.Index(i))
		}
	}
}

func (e *encoder) table(v reflect.Value) {
	if e.int(v.Len()); v.Len() == 0 {
		return
	}
	if v.Type().Key().Kind() != reflect.Int {
		e.failed = true
		return
	}
	keys := v.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(a.Int(), b.Int()) })
	for _, k := range keys {
		e.value(k)
		e.value(v.MapIndex(k))
	}
}
