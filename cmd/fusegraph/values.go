package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/textfile"
)

// nameOf is the name that the text gives a value's node in quotes, or else its place, as in "#0".
func nameOf(values []*graph.Value, i int) string {
	if names := values[i].Node.Names; len(names) > 0 {
		return names[len(names)-1]
	}
	return fmt.Sprint("#", i)
}

// stringOrNonFinite matches a JSON string, or else the bare words that Python writes for numbers that JSON lacks.
var stringOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// parseInputs reads a JSON object of named values. An input that it lacks gets no type.
func parseInputs(text string, g *graph.Graph) ([]graph.Tensor, error) {
	text, err := textfile.Decode(text)
	if err != nil {
		return nil, err
	}
	text = stringOrNonFinite.ReplaceAllStringFunc(text, func(word string) string {
		if word[0] == '"' {
			return word
		}
		return strconv.Quote(word)
	})
	var object json.RawMessage
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(text), &object)); ok {
		return nil, fmt.Errorf("line %d: %w", 1+strings.Count(text[:syntax.Offset], "\n"), syntax)
	}
	members := json.NewDecoder(bytes.NewReader(object))
	if first, _ := members.Token(); first != json.Delim('{') {
		return nil, errors.New(`want a JSON object such as {"x": [[1, 2], [3, 4]]}`)
	}
	places, names := map[string][]int{}, make([]string, len(g.Inputs))
	for i := range g.Inputs {
		names[i] = nameOf(g.Inputs, i)
		for _, name := range slices.Compact([]string{names[i], fmt.Sprint("#", i)}) {
			places[name] = append(places[name], i)
		}
	}
	inputs := make([]graph.Tensor, len(g.Inputs))
	for members.More() {
		var value json.RawMessage
		key, err := members.Token()
		if err := cmp.Or(err, members.Decode(&value)); err != nil {
			return nil, err
		}
		name := key.(string)
		at := places[name]
		switch {
		case len(at) == 0:
			return nil, fmt.Errorf("the graph has no input %q; it has %q", name, names)
		case len(at) > 1:
			return nil, fmt.Errorf(`several inputs are named %q; name each by its place, as in "#%d"`, name, at[0])
		case inputs[at[0]].DType != 0:
			return nil, fmt.Errorf("input %q is given twice", names[at[0]])
		}
		if inputs[at[0]], err = parseTensor(value, g.Inputs[at[0]].Type); err != nil {
			return nil, fmt.Errorf("input %q of type %v: %w", name, g.Inputs[at[0]].Type, err)
		}
	}
	return inputs, nil
}

// parseTensor reads arrays that are nested as the shape is, or one flat array in row-major order.
func parseTensor(raw []byte, t graph.Type) (graph.Tensor, error) {
	shape := t.Shape
	if bytes.Count(raw, []byte("[")) == 1 {
		shape = graph.Shape{t.Len()}
	}
	elements, err := appendElements(nil, raw, shape)
	if err != nil {
		return graph.Tensor{}, err
	}
	out := graph.NewTensor(t, nil)
	for i, element := range elements {
		if err := parseElement(out, i, element); err != nil {
			return graph.Tensor{}, fmt.Errorf("element %d: %w", i, err)
		}
	}
	return out, nil
}

func appendElements(elements []json.RawMessage, raw []byte, shape graph.Shape) ([]json.RawMessage, error) {
	if len(shape) == 0 {
		return append(elements, raw), nil
	}
	var items []json.RawMessage
	if err := json.Unmarshal(raw, &items); err != nil {
		return nil, fmt.Errorf("want an array of %d items, got %.40s", shape[0], raw)
	}
	if len(items) != shape[0] {
		return nil, fmt.Errorf("want an array of %d items, got one of %d", shape[0], len(items))
	}
	for _, item := range items {
		var err error
		if elements, err = appendElements(elements, item, shape[1:]); err != nil {
			return nil, err
		}
	}
	return elements, nil
}

var truths = map[string]string{"false": "0", "true": "1"}

// parseElement lets a floating-point type round, and no other type change a value.
func parseElement(t graph.Tensor, i int, raw []byte) error {
	text := strings.Trim(string(raw), `"`)
	text = cmp.Or(truths[text], text)
	v, err := strconv.ParseFloat(text, 64) // which knows Inf and NaN, as JSON does not
	if errors.Is(err, strconv.ErrSyntax) {
		return fmt.Errorf("want a number, got %.40s", raw)
	}
	held := err == nil
	if t.DType.IsFloat() {
		t.Set(i, v)
		held = held && (t.At(i) == v || !math.IsInf(t.At(i), 0))
	} else if exact, ok := new(big.Rat).SetString(text); !ok || !exact.IsInt() || !exact.Num().IsInt64() {
		held = false
	} else if t.DType.IsInt() {
		t.SetInt(i, exact.Num().Int64())
		held = t.Int(i) == exact.Num().Int64()
	} else {
		t.Set(i, v)
		held = t.At(i) == v
	}
	if !held {
		return fmt.Errorf("%v cannot hold %.40s", t.DType, text)
	}
	return nil
}

// randomTensor draws floating-point elements from the standard normal distribution. Others are 0.
func randomTensor(t graph.Type, seed uint64, place int) graph.Tensor {
	out, r := graph.NewTensor(t, nil), rand.New(rand.NewPCG(seed, uint64(place)))
	for i := 0; t.DType.IsFloat() && i < t.Len(); i++ {
		out.Set(i, r.NormFloat64())
	}
	return out
}

// formatElement gives the fewest digits that identify element i.
func formatElement(t graph.Tensor, i int) string {
	switch t.DType {
	case graph.F32:
		return strconv.FormatFloat(t.At(i), 'g', -1, 32)
	case graph.F64:
		return strconv.FormatFloat(t.At(i), 'g', -1, 64)
	case graph.I64:
		return strconv.FormatInt(t.Int(i), 10)
	default:
		return strconv.FormatFloat(t.At(i), 'f', -1, 64)
	}
}

func printSummary(w io.Writer, name string, t graph.Tensor) {
	const shown = 6
	first := lists.Tabulate(min(t.Len(), shown), func(i int) string { return formatElement(t, i) })
	if t.Len() > shown {
		least, most, sum := math.Inf(1), math.Inf(-1), 0.0
		for i := range t.Len() {
			least, most, sum = min(least, t.At(i)), max(most, t.At(i)), sum+t.At(i)
		}
		low, high := fmt.Sprintf("%.6g", least), fmt.Sprintf("%.6g", most)
		if t.DType.IsInt() {
			smallest, largest := t.Int(0), t.Int(0)
			for i := range t.Len() {
				smallest, largest = min(smallest, t.Int(i)), max(largest, t.Int(i))
			}
			low, high = fmt.Sprint(smallest), fmt.Sprint(largest)
		}
		first = append(first, fmt.Sprintf("... (min %s, mean %.6g, max %s)", low, sum/float64(t.Len()), high))
	}
	fmt.Fprintf(w, "%q %v = %s\n", name, t.Type, strings.Join(first, " "))
}

type jsonOutput struct {
	Name   string            `json:"name"`
	DType  string            `json:"dtype"`
	Shape  []int             `json:"shape"`
	Values []json.RawMessage `json:"values"`
}

func newJSONOutput(name string, t graph.Tensor) jsonOutput {
	out := jsonOutput{name, t.DType.String(), append([]int{}, t.Shape...), make([]json.RawMessage, t.Len())}
	for i := range out.Values {
		text := formatElement(t, i)
		if v := t.At(i); math.IsNaN(v) || math.IsInf(v, 0) {
			text = strconv.Quote(text)
		}
		out.Values[i] = json.RawMessage(text)
	}
	return out
}
