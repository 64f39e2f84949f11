package model

import (
	"cmp"
	"math"

	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

// rope is a rotary embedding, of which some pairs may turn more slowly by a factor.
type rope struct {
	base, factor float64
	gain         float64 // of the result
	// YaRN slows no pair that turns more than fast times in the original length, and wholly those that turn fewer than slow times.
	original, fast, slow float64
}

// readRoPE reads rope_parameters, or the older rope_scaling, over what is already known.
func readRoPE(o *settings.Object, r rope, positions int) rope {
	r.base = settings.Positive(o, "rope_theta", r.base)
	settings.OneOf(o, "partial_rotary_factor", 1.0)
	key := "rope_type"
	if o.Ignore("type"); !o.Has(key) {
		key = "type"
	}
	switch settings.OneOf(o, key, "default", "linear", "dynamic", "yarn") {
	case "linear":
		r = rope{base: r.base, factor: settings.Positive(o, "factor", 0.0), gain: 1}
	case "dynamic": // which starts past max_position_embeddings, where a sequence is refused
		o.Ignore("factor")
	case "yarn":
		r.factor, r.original = settings.Positive(o, "factor", 0.0), settings.Positive(o, "original_max_position_embeddings", float64(positions))
		r.fast, r.slow = settings.Positive(o, "beta_fast", 32.0), settings.Positive(o, "beta_slow", 1.0)
		r.gain = settings.Positive(o, "attention_factor", 1+0.1*math.Log(max(r.factor, 1)))
	}
	return r
}

// options are for heads of a size, at positions below length.
func (r rope) options(n *net.Net, name string, size, length int) nn.RoPEOptions {
	if r.factor == 0 {
		return nn.RoPEOptions{Layout: nn.BSHD, Base: r.base}
	}
	pairs := size / 2
	cos, sin := make([]float32, length*pairs), make([]float32, length*pairs)
	for pair := range pairs {
		share := r.slowed(float64(pair), float64(size))
		rate := math.Pow(r.base, -float64(pair)/float64(pairs)) * (1 - share + share/r.factor)
		for position := range length {
			s, c := math.Sincos(float64(position) * rate)
			cos[position*pairs+pair], sin[position*pairs+pair] = float32(r.gain*c), float32(r.gain*s)
		}
	}
	return nn.RoPEOptions{Layout: nn.BSHD, Cos: n.Table(name+" cos", cos, length, pairs), Sin: n.Table(name+" sin", sin, length, pairs)}
}

// slowed returns the share of a pair's rate that the factor divides.
func (r rope) slowed(pair, size float64) float64 {
	if r.original == 0 {
		return 1
	}
	turning := func(turns float64) float64 {
		return size / 2 * math.Log(r.original/(2*math.Pi*turns)) / math.Log(r.base)
	}
	first, last := max(math.Floor(turning(r.fast)), 0), min(math.Ceil(turning(r.slow)), size-1)
	return min(max((pair-first)/cmp.Or(last-first, 0.001), 0), 1)
}
