package graph

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/scanner"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/textfile"
)

// Parse reads the text form. Values may have any identifier as their name, and
// an operand may be a nested call such as exp(x) or softmax(x axes=(1)). The text
// is UTF-8, or UTF-16 with a byte order mark. Any line endings, blank lines and
// // comments are accepted. Errors give the line and column.
func Parse(text string) (*Graph, error) {
	g, _, err := ParseIdentified(text)
	return g, err
}

// ParseIdentified is Parse, and also gives the first identifier of each node that has one.
func ParseIdentified(text string) (*Graph, map[*Node]string, error) {
	if len(text) > MaxText {
		return nil, nil, fmt.Errorf("the text is longer than %d MiB; pass large tensors as inputs, not as constants", MaxText>>20)
	}
	text, err := textfile.Decode(text)
	if err != nil {
		return nil, nil, err
	}
	identifiers := map[*Node]string{}
	g, err := Build(func(b *Builder) []*Value {
		p := &parser{b: b, values: map[string]*Value{}, identifiers: identifiers}
		p.Init(strings.NewReader(text))
		p.Mode = scanner.ScanIdents | scanner.ScanFloats | scanner.ScanStrings | scanner.ScanComments | scanner.SkipComments
		p.Whitespace &^= 1 << '\n'
		p.Error = func(s *scanner.Scanner, msg string) { p.failAt(s.Pos(), msg) }
		p.next()
		return p.file()
	})
	return g, identifiers, err
}

// MaxText is the length in bytes of the longest text that Parse reads.
const MaxText = 256 << 20

// maxNesting bounds the depth of nested calls, and so the parser's stack.
const maxNesting = 200

type parser struct {
	scanner.Scanner
	token       rune
	depth       int
	b           *Builder
	values      map[string]*Value
	identifiers map[*Node]string
	value       literal // the last attribute of that name
}

func (p *parser) failAt(at scanner.Position, msg string) {
	p.b.Names = nil
	p.b.Fail(errors.New("line " + strconv.Itoa(max(at.Line, 1)) + ", column " + strconv.Itoa(max(at.Column, 1)) + ": " + msg))
}

func (p *parser) fail(msg string) { p.failAt(p.Position, msg) }
func (p *parser) next()           { p.token = p.Scan() }

func (p *parser) unexpected(want string) {
	got := strconv.Quote(p.TokenText())
	if p.token == scanner.EOF {
		got = "the end of the text"
	}
	p.fail("want " + want + ", got " + got)
}

func (p *parser) accept(token rune) bool {
	if p.token != token {
		return false
	}
	p.next()
	return true
}

func (p *parser) expect(token rune) {
	if !p.accept(token) {
		p.unexpected(strconv.QuoteRune(token))
	}
}

func (p *parser) skipLines() {
	for p.token == '\n' {
		p.next()
	}
}

func (p *parser) word() string {
	text := p.TokenText()
	if !p.accept(scanner.Ident) {
		p.unexpected("a name")
	}
	return text
}

func (p *parser) oneOf(words ...string) int {
	i := slices.Index(words, p.TokenText())
	if i < 0 || p.token != scanner.Ident {
		p.unexpected(strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), " or "))
	}
	p.next()
	return i
}

func signed[T int | float64 | literal](p *parser, want string, parse func(string) (T, error)) T {
	sign := ""
	if p.token == '-' || p.token == '+' {
		sign = p.TokenText()
		p.next()
	}
	x, err := parse(sign + p.TokenText())
	if err != nil {
		p.unexpected(want)
	}
	p.next()
	return x
}

func (p *parser) integer() int { return signed(p, "an integer", strconv.Atoi) }

func (p *parser) number() float64 {
	return signed(p, "a number", func(s string) (float64, error) { return strconv.ParseFloat(s, 64) })
}

// literal is a number as written. If it is an integer in full, float64 may not hold it.
type literal struct {
	float float64
	exact int64
	full  bool
	huge  bool // it is an integer beyond int64, though it may round to the least
}

func (p *parser) literal() literal {
	return signed(p, "a number", func(s string) (literal, error) {
		x, err := strconv.ParseFloat(s, 64)
		exact, failure := strconv.ParseInt(s, 10, 64)
		return literal{x, exact, failure == nil, errors.Is(failure, strconv.ErrRange)}, err
	})
}

// constant returns a tensor of the given literals, which only a floating-point type may round.
func constant(t Type, values ...literal) (Tensor, error) {
	out := NewTensor(t, nil)
	for i, x := range values {
		if x.full && t.DType == I64 {
			out.SetInt(i, x.exact)
		} else if out.Set(i, x.float); !t.DType.IsFloat() && (x.huge || out.At(i) != x.float) {
			return out, fmt.Errorf("%v cannot hold %v", t.DType, x.float)
		}
	}
	return out, nil
}

func separated[T int | float64 | literal | string | *Value](p *parser, item func() T) []T {
	items := []T{item()}
	for p.accept(',') {
		items = append(items, item())
	}
	return items
}

func list[T int | float64 | literal](p *parser, open, shut rune, item func() T) []T {
	p.expect(open)
	if p.accept(shut) {
		return nil
	}
	items := separated(p, item)
	p.expect(shut)
	return items
}

func (p *parser) tensorType() Type {
	names := lists.Tabulate(len(dtypes), func(d int) string { return dtypes[d].name })
	return Type{DType(p.oneOf(names...)), list(p, '[', ']', p.integer)}
}

func (p *parser) file() []*Value {
	p.skipLines()
	p.oneOf("fusegraph")
	at := p.Position
	if version := p.integer(); version != textVersion {
		p.failAt(at, fmt.Sprintf("the text has format version %d, and this release reads version %d", version, textVersion))
	}
	for {
		p.expect('\n')
		p.skipLines()
		if p.TokenText() == "return" {
			break
		}
		p.definition()
	}
	p.next()
	var outputs []*Value
	if p.token == scanner.Ident {
		outputs = separated(p, p.operand)
	}
	if p.skipLines(); p.token != scanner.EOF {
		p.unexpected("the end of the text")
	}
	return outputs
}

func (p *parser) definition() {
	at := p.Position
	names := separated(p, p.word)
	p.expect('=')
	opAt := p.Position
	n := p.call(opAt, p.word(), true)
	if len(names) != len(n.Out) {
		p.failAt(at, fmt.Sprintf("%s has %d results, got %d names", n.Op, len(n.Out), len(names)))
	}
	for i, name := range names {
		if p.values[name] != nil {
			p.failAt(at, name+" is defined twice")
		}
		p.values[name] = n.Out[i]
		if p.identifiers[n] == "" {
			p.identifiers[n] = name
		}
	}
}

func (p *parser) operand() *Value {
	at := p.Position
	name := p.word()
	if p.token == '(' {
		return p.call(at, name, false).Out[0]
	}
	if p.values[name] == nil {
		p.failAt(at, name+" is not defined")
	}
	return p.values[name]
}

// call reads from the opening parenthesis on. Attributes follow the closing one
// in a definition, and precede it in a nested call.
func (p *parser) call(at scanner.Position, op string, outermost bool) *Node {
	if p.depth++; p.depth > maxNesting {
		p.fail("calls are nested too deeply")
	}
	defer func() { p.depth-- }()
	p.expect('(')
	var in []*Value
	if p.token == scanner.Ident && p.Peek() != '=' {
		in = separated(p, p.operand)
	}
	var a Attrs
	p.value = literal{}
	p.attributes(&a)
	p.expect(')')
	p.b.Names = nil
	if outermost {
		p.attributes(&a)
		for ; p.token == scanner.String; p.next() {
			name, err := strconv.Unquote(p.TokenText())
			if err != nil {
				p.unexpected("a quoted name")
			}
			p.b.Names = append(p.b.Names, name)
		}
	}
	if _, err := Op(op).infer(in, &a); err != nil {
		p.failAt(at, err.Error())
	}
	if err := checkWritten(Op(op), in, &a); err != nil {
		p.failAt(at, op+": "+err.Error())
	}
	if a.Type.DType == I64 && p.value.full && Truncate[int64](a.Value) != p.value.exact {
		if Op(op) != Fill {
			p.failAt(at, fmt.Sprintf("%s: the value %d has more than 53 significant bits; use concat with a fill", op, p.value.exact))
		}
		one, _ := constant(Type{DType: I64}, p.value)
		return p.b.Broadcast(p.b.Const(one), a.Type.Shape).Node
	}
	if Op(op) == Fill || Op(op) == Pad {
		if _, err := constant(Type{DType: a.Type.DType}, p.value); err != nil {
			p.failAt(at, op+": "+err.Error())
		}
	}
	return p.b.Node(Op(op), a, in...)
}

// checkWritten refuses what fits an op's shape rule, but would change its meaning when it is compiled.
func checkWritten(op Op, in []*Value, a *Attrs) error {
	switch {
	case op == Grad && slices.ContainsFunc(in[2*a.Count:], func(x *Value) bool { return x.Node.Op != Input && x.Node.Op != Watch }):
		return errors.New("want gradients of inputs only, or of values that pass through watch()")
	case op == Iota:
		_, err := constant(Type{DType: a.Type.DType}, literal{float: float64(a.Type.Dim(a.Axes[0]) - 1)})
		return err
	}
	return nil
}

func (p *parser) attributes(a *Attrs) {
	for p.token == scanner.Ident {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == p.TokenText() })
		if i < 0 {
			p.unexpected("an attribute")
		}
		if fields[i].isSet(a) {
			p.fail(fields[i].name + " is given twice")
		}
		p.next()
		p.expect('=')
		fields[i].parse(p, a)
	}
}
