package tests

import (
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/nn"
)

// This file spells attention on sequences. Each slot of q, k and v is gathered from a table: the two
// rows of poison, followed by the real ones. So no poison meets a weight, or reaches a real row's gradient.
const (
	paddingRow = iota
	neighbourRow
	firstRealRow
)

const sequenceCount = 3

// poison returns the first rows of such a table.
func (s *speller) poison(width int) *G.Node {
	data := s.normal(firstRealRow * width)
	for row := range slices.Chunk(data, width) {
		value := list{math.NaN(), math.Inf(1), math.Inf(-1), 3e38, -1e6, 0}[s.rand.IntN(6)]
		if at := s.rand.IntN(2 * width); at < width {
			row = row[at : at+1]
		}
		if s.hostile {
			copy(row, slices.Repeat(list{value}, len(row)))
		}
	}
	return s.input(data, firstRealRow, width)
}

// seats returns the table rows of one sequence, padded to so many slots.
func (s *speller) seats(length, slots, realRows int, spoiled bool) []int {
	return generate(slots, func(i int) int {
		switch {
		case i >= length:
			return paddingRow
		case spoiled:
			return neighbourRow
		}
		return firstRealRow + s.rand.IntN(realRows)
	})
}

// readable maps each slot to itself if its row is from on, and otherwise to the first real one.
func readable(seats []int, from func(row int) bool) []int {
	first := slices.IndexFunc(seats, func(row int) bool { return row >= firstRealRow })
	return generate(len(seats), func(i int) int {
		if from(seats[i]) {
			return i
		}
		return first
	})
}

func isReal(row int) bool      { return row >= firstRealRow }
func isUnspoiled(row int) bool { return row != neighbourRow }

// sequenceAttention is what padded and cached attention share.
type sequenceAttention struct {
	*speller
	nn.AttentionOptions
	x, flat              *G.Node
	batch, kvHeads, head int
	poisons              G.Nodes
}

func (s *speller) sequenceAttention(x *G.Node) *sequenceAttention {
	a := &sequenceAttention{speller: s, x: x, flat: reshaped(x, x.Shape()[0]*x.Shape()[1], x.Shape()[2]), batch: sequenceCount}
	a.kvHeads, a.head = s.size(spelledHeads, 1), s.size(8, 8, 3, 64)
	if s.pick("layout", "BSHD", "BHSD") == "BSHD" {
		a.Layout = nn.BSHD
	}
	switch s.pick("attention has", "no more", "a window", "a cap", "ALiBi", "sinks") {
	case "a window":
		a.Window = nn.SlidingWindow(3)
	case "a cap":
		a.Softcap = 2
	case "ALiBi":
		a.ALiBi = nn.ALiBiSlopes(spelledHeads)
	case "sinks": // not learned: a spoiled sequence has a share in their gradient
		a.Sinks = s.random(1, spelledHeads)
	}
	return a
}

func (a *sequenceAttention) seated(rows, seats *G.Node) *G.Node {
	a.poisons = append(a.poisons, a.poison(rows.Shape()[1]))
	return must(G.ByIndices(must(G.Concat(0, a.poisons[len(a.poisons)-1], rows)), seats, 0))
}

// laidOut converts between BSHD and the layout.
func (a *sequenceAttention) laidOut(x *G.Node) *G.Node {
	if a.Layout == nn.BSHD {
		return x
	}
	return must(G.Transpose(x, 0, 2, 1, 3))
}

func (a *sequenceAttention) operands(queries, keys *G.Node) (q, k, v *G.Node) {
	operand := func(seats *G.Node, heads int) *G.Node {
		return a.laidOut(reshaped(a.seated(a.project(a.flat, heads*a.head), seats), a.batch, seats.Shape()[0]/a.batch, heads, a.head))
	}
	return operand(queries, spelledHeads), operand(keys, a.kvHeads), operand(keys, a.kvHeads)
}

// flatten gives the result one row for each slot.
func (a *sequenceAttention) flatten(y *G.Node) *G.Node {
	return reshaped(a.laidOut(y), y.Shape().TotalSize()/(spelledHeads*a.head), spelledHeads*a.head)
}

// finish reads the given slots of y, and makes a tensor like x of some.
func (a *sequenceAttention) finish(y, slots *G.Node) *G.Node {
	y = must(G.ByIndices(y, slots, 0))
	a.read = append(a.read, y)
	some := a.rows(y, generate(a.flat.Shape()[0], func(int) int { return a.rand.IntN(y.Shape()[0]) }))
	return must(G.Add(a.x, reshaped(a.project(some, a.x.Shape()[2]), a.x.Shape()...)))
}

// padded is nn.Attention with lengths or offsets. One sequence may be poison throughout.
func (s *speller) padded(x *G.Node) *G.Node {
	a, slots := s.sequenceAttention(x), s.size(9, 9, 20, 70)
	packed, spoiled := s.pick("sequences are", "padded", "packed") == "packed", -1
	if s.pick("a neighbour is", "spoiled", "clean") == "spoiled" {
		spoiled = s.rand.IntN(sequenceCount)
	}
	arrange := func() (seats []int, bounds *G.Node) {
		lengths, offsets := make([]int, sequenceCount), []int{0}
		for i := range lengths {
			if lengths[i] = s.rand.IntN(slots + 1); i == (spoiled+1)%sequenceCount {
				lengths[i] = max(lengths[i], 1)
			}
			room := slots
			if packed {
				room = lengths[i]
			}
			seats = append(seats, s.seats(lengths[i], room, a.flat.Shape()[0], i == spoiled)...)
			offsets = append(offsets, len(seats))
		}
		if packed {
			return append(seats, s.seats(0, sequenceCount*slots-len(seats), 0, false)...), s.ints(offsets)
		}
		return seats, s.ints(lengths)
	}
	seats, queryBounds := arrange()
	queries := s.ints(seats)
	keys, keyBounds := queries, queryBounds
	if s.pick("keys are", "the queries", "others") == "others" {
		others, bounds := arrange()
		keys, keyBounds = s.ints(others), bounds
	}
	if packed {
		a.batch, a.QueryOffsets, a.KeyOffsets = 1, queryBounds, keyBounds
	} else {
		a.QueryLengths, a.KeyLengths = queryBounds, keyBounds
	}
	a.MaskType = []nn.MaskType{nn.Padding, nn.PaddingCausal, nn.PaddingCausalBottomRight}[s.size(0, 1, 2)]
	if s.pick("weights are then", "kept", "kept", "dropped") == "dropped" {
		a.Dropout, s.drops = 0.25, true
	}
	q, k, v := a.operands(queries, keys)
	if spoiled < 0 { // padding gets a gradient of 0
		s.weights = append(s.weights, a.poisons...)
	}
	y := a.flatten(must(nn.Attention(q, k, v, a.AttentionOptions)))
	if s.pick("the result's gradient is", "clean", "poisoned") == "poisoned" {
		y = must(G.HadamardProd(y, a.seated(s.random(1, a.flat.Shape()[0], y.Shape()[1]), queries)))
		return a.finish(y, s.ints(readable(seats, isReal)))
	}
	return a.finish(y, s.ints(readable(seats, isUnspoiled)))
}

// varying returns an Int input with other contents on each run.
func (s *speller) varying(runs [statefulRuns][]int) *G.Node {
	n := s.ints(runs[0])
	s.feeds = append(s.feeds, func(run int) { accepted(G.Let(n, intVector(runs[run]))) })
	return n
}

// cached serves requests from a KVCache. Some are poison, and the next in their place starts at position 0.
func (s *speller) cached(x *G.Node) *G.Node {
	a, slots := s.sequenceAttention(x), s.size(3, 1, 1, 20)
	var seats, starts, lengths, read [statefulRuns][]int
	for entry := range sequenceCount {
		position, spoiled := 0, false
		for run := range statefulRuns {
			needed := entry == run%sequenceCount // each run has a real row
			if run == 0 || s.rand.IntN(3) == 0 || needed && spoiled {
				position, spoiled = 0, !needed && s.rand.IntN(3) > 0
			}
			length := s.rand.IntN(slots + 1)
			if needed || spoiled {
				length = max(length, 1)
			}
			seats[run] = append(seats[run], s.seats(length, slots, a.flat.Shape()[0], spoiled)...)
			starts[run], lengths[run] = append(starts[run], position), append(lengths[run], length)
			position += length
		}
	}
	for run := range read {
		read[run] = readable(seats[run], isUnspoiled)
	}
	cache, err := nn.NewKVCache(nn.KVCacheOptions{
		Dtype: s.dt, Batch: sequenceCount, KVHeads: a.kvHeads, HeadSize: a.head, Length: statefulRuns * slots, Window: a.Window,
	})
	accepted(err)
	at := s.varying(seats)
	q, k, v := a.operands(at, at)
	a.QueryLengths = s.varying(lengths)
	return a.finish(a.flatten(must(cache.Attention(q, k, v, s.varying(starts), a.AttentionOptions))), s.varying(read))
}
