package main

import "github.com/fusegraph/fusegraph/nn"

const (
	dropout   = 0.1
	learnRate = 1e-4

	forward, train = "forward", "train" // train is forward and backward, and for a whole model Adam too
	tapeMachine    = "tape"
	ownBF16        = "bf16" // fusegraph itself, as the peer of FP8
)

// size holds a case's dimensions by name. The peers read the same names.
type size map[string]int

// A family is one computation at any size.
type family struct {
	name string
	// build adds the computation to a net, and returns its result.
	build func(*net, size) node
	// check is the error of a run against float64. It is nil for whole models,
	// which are judged by a second, float64 run.
	check func(*trial, size) (float64, error)
	// work is the floating-point operations of a forward run, and the factor for training.
	work func(size) (amount, training float64)
	// elements is the least number that a run reads and writes. It may be nil if work is the limit.
	elements func(s size, trains bool) int
	// bytes replaces elements where operands or results are codes.
	bytes func(size) int
	// plain is the same computation on values, if this one takes codes.
	plain *family
}

// bar is the speed-up over the fastest of some peers that a case must reach, and aims for.
// With no peers it is a share of the card's ceiling, and a zero bar asks nothing.
type bar struct {
	peers     []string
	must, aim float64
}

type benchCase struct {
	name   string
	family *family
	size   size
	bars   map[string][]bar // by mode; the case runs in the modes that are listed
	// near names the case whose rate this one must nearly keep, at a less convenient size.
	near string
}

// nearShare is the part of its neighbour's rate that a case must keep.
const nearShare = 0.85

// bars takes must and aim for the forward run, and then for training if the case has that.
func bars(peers []string, figures ...float64) map[string][]bar {
	byMode := map[string][]bar{}
	for i, mode := range []string{forward, train}[:len(figures)/2] {
		byMode[mode] = []bar{{peers, figures[2*i], figures[2*i+1]}}
	}
	return byMode
}

func heads(batch, heads, kvHeads, length, dim, left, right int) size {
	return size{"batch": batch, "heads": heads, "kv_heads": kvHeads, "length": length, "dim": dim, "left": left, "right": right}
}

func (s size) withLayers(width, ffn, layers int) size {
	s["width"], s["ffn"], s["layers"] = width, ffn, layers
	return s
}

func smallTransformer() size { return heads(8, 4, 4, 256, 64, 63, 0).withLayers(256, 1024, 4) }

func gpuCases() []benchCase {
	compile, products := []string{"compile"}, []string{"compile", "max-autotune", "xla"}
	both, flex := []string{"cudnn", "flex"}, []string{"flex"}
	alone := map[string][]bar{forward: nil, train: nil}
	return []benchCase{
		{"R1", &residual, size{"rows": 16384, "cols": 4096}, bars(compile, 1.6, 1.75, 1.5, 1.7), ""},
		{"R2", &residual, size{"rows": 8192, "cols": 1024}, bars(compile, 1.5, 1.8, 1.3, 1.6), ""},
		{"G1", &gated, size{"m": 8192, "k": 4096, "n": 14336}, bars(products, 1.0, 1.1), ""},
		{"G2", &gated, size{"m": 4096, "k": 2304, "n": 9216}, bars(products, 1.03, 1.15), ""},
		{"G3", &gated, size{"m": 16384, "k": 768, "n": 1152}, bars(products, 1.25, 1.5), ""},
		{"G4", &gated, size{"m": 16, "k": 4096, "n": 14336}, bars(products, 1.0, 1.15), ""},
		{"A1", &attention, heads(1, 32, 8, 16384, 128, 4095, 0), bars(both, 1.0, 1.2, 0.95, 1.15), ""},
		{"A2", &attention, heads(4, 32, 8, 8192, 128, 1023, 0), bars(both, 1.1, 1.35, 1.1, 1.4), ""},
		{"A3", &attention, heads(4, 8, 4, 8192, 256, 1023, 0), bars(both, 1.05, 1.35, 1.0, 1.4), ""},
		{"A4", &attention, heads(8, 12, 12, 8192, 64, 64, 64), bars(flex, 1.7, 2.3, 1.8, 2.8), ""}, // cuDNN refuses this window
		{"A5", &attention, heads(2, 32, 8, 8192, 128, -1, 0), bars(both, 1.0, 1.15, 0.95, 1.15), ""},
		{"B1", &transformer, heads(2, 16, 4, 4096, 128, 1023, 0).withLayers(2048, 8192, 2), bars(compile, 1.08, 1.25, 1.08, 1.35), ""},
		{"B2", &transformer, smallTransformer(), bars(compile, 1.1, 1.8, 1.1, 1.8), ""},
		{"D1", &decoding, heads(16, 32, 8, 8192, 128, -1, 0), bars(nil, 0.8, 0.9), ""},
		{"D2", &decoding, heads(1, 32, 8, 8192, 128, -1, 0), map[string][]bar{forward: {{}}}, ""},
		{"N1", &residual, size{"rows": 15000, "cols": 4200}, alone, "R1"},
		{"N2", &gated, size{"m": 3000, "k": 2304, "n": 9216}, map[string][]bar{forward: nil}, "G2"},
		{"N3", &attention, heads(4, 32, 8, 8000, 128, 777, 0), alone, "A2"},
	}
}

// fp8Cases shares the sizes of gpuCases.
func fp8Cases() []benchCase {
	sizes := map[string]size{}
	for _, c := range gpuCases() {
		sizes[c.name] = c.size
	}
	products, own := []string{"compile", "max-autotune"}, []string{ownBF16}
	alone := map[string][]bar{forward: nil}
	tensor, copying := size{"rows": 16384, "cols": 8192}, bars(nil, 0.85, 0.95)
	return []benchCase{
		{"G1", &gatedFP8, sizes["G1"], bars(products, 1.05, 1.25), ""},
		{"G2", &gatedFP8, sizes["G2"], bars(products, 1.1, 1.3), ""},
		{"G3", &gatedFP8, sizes["G3"], bars(products, 1.3, 1.6), ""},
		{"G4", &gatedFP8, sizes["G4"], bars(products, 1.0, 1.3), ""},
		{"A1", &attentionFP8, sizes["A1"], bars(own, 1.15, 1.5), ""},
		{"A3", &attentionFP8, sizes["A3"], bars(own, 1.0, 1.4), ""},
		{"A5", &attentionFP8, sizes["A5"], bars(own, 1.15, 1.5), ""},
		{"B1", &transformer, sizes["B1"], bars(own, 1.25, 1.5, 0, 0), ""},
		{"D1", &cachedFP8, sizes["D1"], bars(own, 0, 0), ""},
		{"D2", &cachedFP8, sizes["D2"], bars(own, 0, 0), ""},
		{"Q1", quantizing(current, nn.Rowwise), tensor, copying, ""},
		{"Q2", quantizing(current, nn.Colwise), tensor, copying, ""},
		{"Q3", quantizing(current, nn.Both), tensor, copying, ""},
		{"Q4", quantizing(delayed, nn.Rowwise), tensor, copying, ""},
		{"Q5", quantizing(delayed, nn.Colwise), tensor, copying, ""},
		{"Q6", quantizing(delayed, nn.Both), tensor, copying, ""},
		{"Q7", quantizing(blocks, nn.Rowwise), tensor, copying, ""},
		{"Q8", quantizing(blocks, nn.Colwise), tensor, copying, ""},
		{"Q9", quantizing(blocks, nn.Both), tensor, copying, ""},
		{"N1", quantizing(delayed, nn.Both), size{"rows": 15000, "cols": 8200}, alone, "Q6"},
		{"N2", &gatedFP8, sizes["N2"], alone, "G2"},
		{"N3", &attentionFP8, heads(1, 32, 8, 16000, 128, 3777, 0), alone, "A1"},
	}
}

func cpuCases() []benchCase {
	inBothModes := func(b ...bar) map[string][]bar { return map[string][]bar{forward: b, train: b} }
	tape, eager := []string{tapeMachine}, []string{"eager"}
	return []benchCase{
		{"B2", &transformer, smallTransformer(), inBothModes(bar{tape, 8, 15}, bar{eager, 1.0, 1.4}), ""},
		{"C1", &convnet, size{"batch": 64, "side": 28, "channels": 32, "hidden": 625}, inBothModes(bar{tape, 4, 10}, bar{eager, 0.7, 1.2}), ""},
		{"M1", &perceptron, size{"batch": 1, "width": 32, "layers": 3}, inBothModes(bar{tape, 2, 10}), ""},
	}
}
