package gemm

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	chunkRows     = 16 // a warp finishes chunks of 16 × 64
	chunkBytes    = chunkRows * boxRows * 2
	chunkElements = chunkRows * boxRows / arch.WarpSize // of one thread
	maxStaged     = 3                                   // matrices loaded by TMA; each takes 16 registers
	maxAmaxes     = 4                                   // AbsMax stores, so that the members of a joined launch fit in one tally
	keepsPerBlock = 8
)

// route is how a load or a store of the epilogue reaches memory.
type route uint8

const (
	direct  route = iota
	staged        // by TMA, through shared memory
	vector        // a load that is the same in every row, shared out by shuffles
	column        // a load that is the same along each row
	scalar        // a value that is the same everywhere, loaded or computed once
	mask          // a dropout mask, drawn once for a quad of threads
	swapped       // the sum at another column of the tile
)

// access is a load, a mask or a store.
type access struct {
	index   int // in Loop.Instrs, or in Loop.Stores
	route   route
	view    plan.View
	tiled   tiled // if staged
	repeats bool  // tiled is a table that the result repeats
}

// epilogue is the plan for a product's epilogue: see csrc/sm90/gemm_epilogue.cuh.
type epilogue struct {
	loop           *plan.Loop
	body           *codegen.Body
	scalarFormulas *codegen.Body // the loop as it was, before anything posed as a load
	loads, stores  []access
	width          int // the columns that body computes at once
	// placeholder is the buffer that masks, swapped sums and computed scalars pose as loads from, so
	// that body takes them as operands. It is never read.
	placeholder *plan.Buffer
}

func planEpilogue(p *plan.GEMM) (*epilogue, error) {
	if rows, cols := p.Epilogue.Reduces(); rows || cols {
		return nil, errors.New("the epilogue reduces")
	}
	if n := len(p.Epilogue.StoresOf(plan.AbsMax)); n > maxAmaxes {
		return nil, fmt.Errorf("the epilogue has %d amax stores, and there is room for %d", n, maxAmaxes)
	}
	e := &epilogue{loop: &p.Epilogue, width: 2, placeholder: &plan.Buffer{DType: graph.F32}}
	posed := p.Epilogue
	posed.Instrs = slices.Clone(posed.Instrs)
	same, transposed := p.Epilogue.Scalars(), inTF32(p)
	if transposed {
		e.width = packWidth(e.loop)
	}
	for i, in := range p.Epilogue.Instrs {
		switch {
		case in.Swap != 0:
			e.loads = append(e.loads, access{index: i, route: swapped})
			posed.Instrs[i] = plan.Instr{Kind: plan.Load, View: plan.Dense(e.placeholder, posed.Rows, posed.Cols)}
		case in.Kind == plan.Accumulator2 && p.B2 == nil:
			return nil, errors.New("the epilogue uses A·B2, and there is no B2")
		case transposed: // its threads finish neighbouring columns, so they need no other route
			if in.Kind == plan.Load {
				e.loads = append(e.loads, access{index: i, view: in.View})
			}
		case same[i] && in.Kind == plan.Apply:
			everywhere := plan.View{Buffer: e.placeholder, Rows: layout.Layout{{Size: posed.Rows}}, Cols: layout.Layout{{Size: posed.Cols}}}
			e.loads = append(e.loads, access{index: i, route: scalar})
			posed.Instrs[i] = plan.Instr{Kind: plan.Load, View: everywhere}
		case in.Kind == plan.Load:
			e.loads = append(e.loads, e.routeLoad(i, in.View, p.M))
		case in.Kind == plan.Keep && codegen.Run(in.View, keepsPerBlock) == keepsPerBlock:
			e.loads = append(e.loads, access{index: i, route: mask, view: in.View})
			posed.Instrs[i].Kind, posed.Instrs[i].View.Buffer = plan.Load, e.placeholder
		}
	}
	for i, s := range p.Epilogue.Stores {
		if s.Kind == plan.AbsMax {
			continue
		}
		if s.Kind != plan.Each {
			return nil, errors.New("the epilogue stores one value a row")
		}
		store := access{index: i, view: s.View}
		if d := s.View.Buffer.DType; !transposed && d.Size() <= 2 && p.N%aligned(d) == 0 { // TMA writes whole pieces of 16 bytes, even past the last column
			store = routeMatrix(i, s.View, p.M, chunkRows)
		}
		e.stores = append(e.stores, store)
	}
	var err error
	if e.scalarFormulas, err = codegen.New(&p.Epilogue); err == nil {
		e.body, err = codegen.New(&posed)
	}
	return e, err
}

// slowDraws counts the random instructions that draw a Philox block for each pair, or more.
func (e *epilogue) slowDraws() int { return len(e.loop.Draws()) - count(e.loads, mask) }

func (e *epilogue) routeLoad(i int, v plan.View, m int) access {
	a := access{index: i, view: v}
	switch size := v.Buffer.DType.Size(); {
	case v.Rows.Fixed() && v.Cols.Fixed():
		a.route = scalar
	case v.Rows.Fixed() && (size == 2 || size == 4) && codegen.Run(v, 2) == 2:
		a.route = vector
	case v.Cols.Fixed():
		a.route = column
	case size == 2 && count(e.loads, staged) < maxStaged:
		if a = routeMatrix(i, v, m, boxRows); a.route == direct {
			return routeTable(i, v, m)
		}
	}
	return a
}

func routeMatrix(i int, v plan.View, m, height int) access {
	a := access{index: i, view: v}
	if batch, rows, ok := v.Rows.Split(m); ok {
		if a.tiled, ok = tile(v, v.Cols, rows, batch, boxRows, height); ok {
			a.route = staged
		}
	}
	return a
}

// routeTable stages a matrix that repeats down or across the result, as a rotary
// embedding's tables do, if it does so in whole boxes.
func routeTable(i int, v plan.View, m int) access {
	once := v
	once.Rows, once.Cols = period(v.Rows), period(v.Cols)
	if t, ok := tile(once, once.Cols, once.Rows, nil, boxRows, boxRows); ok && m%once.Rows.Len() == 0 {
		return access{index: i, route: staged, view: once, tiled: t, repeats: true}
	}
	return access{index: i, view: v}
}

func period(d layout.Layout) layout.Layout {
	if len(d) == 2 && d[0].Stride == 0 && d[1].Size%boxRows == 0 {
		return d[1:]
	}
	return d
}

func on(all []access, routes ...route) []access {
	return slices.DeleteFunc(slices.Clone(all), func(a access) bool { return !slices.Contains(routes, a.route) })
}

func count(all []access, routes ...route) int { return len(on(all, routes...)) }

// list joins a piece of code for each access. k counts the accesses.
func list(all []access, separator string, code func(k int, a access) string) string {
	pieces := make([]string, len(all))
	for k, a := range all {
		pieces[k] = code(k, a)
	}
	return strings.Join(pieces, separator)
}

// source defines the struct Epilogue.
func (e *epilogue) source() string {
	var b strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	early := on(e.loads, vector)
	b.WriteString(e.body.Struct("Generated", e.width))
	line("struct Epilogue {")
	line("  using Body = Generated;")
	line("  using Index = Body::Index;")
	line("  static constexpr int kLoads = %d, kStores = %d, kMasks = %d;",
		count(e.loads, staged), count(e.stores, staged), count(e.loads, mask))
	line("  Body body;")
	line("  RandomState random;")
	line("  struct Scalars { %s };", list(on(e.loads, scalar), " ", loadedMember))
	line("  FG_INLINE Scalars scalars() const {\n%s  }", e.scalars())
	line("  struct Vectors { %s };", list(early, " ", loadedMember))
	line("  FG_INLINE Vectors vectors(Index col) const { return {%s}; }", list(early, ", ", func(_ int, a access) string {
		return fmt.Sprintf("body.load_r%d(0, col)", a.index)
	}))
	line("  static FG_INLINE Vectors vectors_from(const Vectors& v, u32 lane) { return {%s}; }", list(early, ", ", sharedOut))
	line("  struct Columns { %s };", list(on(e.loads, column), " ", loadedMember))
	line("  FG_INLINE Columns columns(Index row) const { return {%s}; }", list(on(e.loads, column), ", ", func(_ int, a access) string {
		return fmt.Sprintf("body.load_r%d(row, 0)", a.index)
	}))
	line("  FG_INLINE u32 draw(int k, Index row, Index col) const {\n%s    return 0;\n  }", list(on(e.loads, mask), "", e.draw))
	line("  FG_INLINE Body::Loaded gather(Index row, Index col, const u32* staged, const Scalars& s, const Vectors& v,")
	line("                                const Columns& c, const u32* masks, const float* sums, int at) const {")
	line("    return {%s};\n  }", list(e.loads, ", ", e.gathered))
	line("  static FG_INLINE u32 staged_result(int k, const Body::Results& out) { return %s0; }",
		list(on(e.stores, staged), "", func(k int, a access) string {
			if a.view.Buffer.DType.IsFP8() {
				return fmt.Sprintf("k == %d ? out.s%d.pair : ", k, a.index)
			}
			return fmt.Sprintf("k == %d ? out.s%d.word[0] : ", k, a.index)
		}))
	line("  static FG_INLINE bool stores_bytes(int k) { return %sfalse; }", list(on(e.stores, staged), "", func(k int, a access) string {
		return fmt.Sprintf("k == %d ? %t : ", k, a.view.Buffer.DType.IsFP8())
	}))
	line("  FG_INLINE void store_direct(const Body::Results& out, Index row, Index col) const { %s }",
		list(on(e.stores, direct), " ", func(_ int, a access) string {
			return fmt.Sprintf("body.store_s%d(out.s%[1]d, row, col);", a.index)
		}))
	line("};")
	return b.String()
}

func loadedMember(_ int, a access) string {
	return fmt.Sprintf("decltype(Body::Loaded::r%d) r%[1]d;", a.index)
}

func sharedOut(_ int, a access) string { return fmt.Sprintf("from_lane(v.r%d, lane)", a.index) }

// scalars writes the statements that load and compute them.
func (e *epilogue) scalars() string {
	var b strings.Builder
	b.WriteString("    using Real = Body::Real;\n    Scalars s;\n")
	for i, same := range e.loop.Scalars() {
		switch kind := e.loop.Instrs[i].Kind; {
		case !same:
		case kind == plan.Load:
			fmt.Fprintf(&b, "    s.r%d = body.load_r%[1]d(0, 0);\n    const Real r%[1]d = s.r%[1]d.get<Real>(0);\n", i)
		case kind == plan.Apply:
			fmt.Fprintf(&b, "    const Real r%d = %s;\n    s.r%[1]d = {{r%[1]d}};\n", i, e.scalarFormulas.Formula(i))
		default:
			fmt.Fprintf(&b, "    const Real r%d = %s;\n", i, e.scalarFormulas.Formula(i))
		}
	}
	return b.String() + "    return s;\n"
}

func (e *epilogue) draw(k int, a access) string {
	in := e.loop.Instrs[a.index]
	return fmt.Sprintf("    if (k == %d) return kept_bits(philox(random, %du, (Index(%d) + %s + %s) / %d), %du);\n",
		k, in.Ordinal, a.view.Offset, codegen.Offset(a.view.Rows, "row"), codegen.Offset(a.view.Cols, "col"), keepsPerBlock, in.Threshold)
}

// gathered is the expression for load k's pair.
func (e *epilogue) gathered(k int, a access) string {
	switch before := count(e.loads[:k], a.route); a.route {
	case staged:
		return fmt.Sprintf("{{staged[%d]}}", before)
	case mask:
		return fmt.Sprintf("kept_pair(masks[%d])", before)
	case swapped:
		return fmt.Sprintf("swapped_pair<%d>(sums, at)", e.loop.Instrs[a.index].Swap)
	case scalar:
		return fmt.Sprint("s.r", a.index)
	case vector:
		return fmt.Sprint("v.r", a.index)
	case column:
		return fmt.Sprint("c.r", a.index)
	default:
		return fmt.Sprintf("body.load_r%d(row, col)", a.index)
	}
}

// bind adds the epilogue's parameters to sig. It returns the braced lists of the
// staged loads and stores, and the one that builds an Epilogue.
func (e *epilogue) bind(sig *signature) (maps, init string) {
	loads := list(on(e.loads, staged), ", ", func(_ int, a access) string {
		rows, cols := 0, 0
		if a.repeats {
			rows, cols = a.tiled.Sizes[1], a.tiled.Sizes[0]
		}
		return fmt.Sprintf("{&%s, %d, %d, %d}", sig.tensorMap(a.tiled), a.tiled.batchStep, rows, cols)
	})
	stores := list(on(e.stores, staged), ", ", func(_ int, a access) string { return "&" + sig.tensorMap(a.tiled) })
	args := e.body.Args()
	if i := slices.Index(args, kernel.Arg(kernel.At(e.placeholder, 0))); i >= 0 {
		args[i] = kernel.At(e.loop.Stores[0].View.Buffer, 0)
	}
	sig.add(sig.own(e.body.Params()), args...)
	init = strings.Replace(e.body.Init(), "tally", fmt.Sprint("tally + ", maxAmaxes*sig.member), 1)
	if count(e.loads, mask) > 0 {
		sig.add(sig.own("const RandomState* state"), kernel.State{})
		init += ", *state"
	}
	return fmt.Sprintf("{%s}, {%s}", loads, stores), "{" + sig.own(init) + "}"
}
