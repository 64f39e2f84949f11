package kerneltest

import (
	"math"
	"runtime"
	"sync"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func flat(d graph.DType, n int) graph.Tensor {
	return graph.NewTensor(graph.Type{DType: d, Shape: graph.Shape{n}}, nil)
}

// Upload replaces a buffer's contents.
func (r *Rig) Upload(b *plan.Buffer, data []byte) {
	r.t.Helper()
	if len(data) != b.Bytes() {
		r.t.Fatalf("buffer b%d holds %d bytes, not %d", b.ID, b.Bytes(), len(data))
	}
	p := r.Address(b)
	r.Do(func() error { return r.Card.Stream.Upload(p, data) })
}

// Fill sets element i of a buffer to value(i), calling it from several
// goroutines. It returns the elements, as rounded to the buffer's type.
func (r *Rig) Fill(b *plan.Buffer, value func(i int) float64) graph.Tensor {
	r.t.Helper()
	out := flat(b.DType, b.Len)
	const chunk = 1 << 14
	Parallel((b.Len+chunk-1)/chunk, func(c int) {
		for i := c * chunk; i < min((c+1)*chunk, b.Len); i++ {
			out.Set(i, value(i))
		}
	})
	r.Upload(b, out.Bytes)
	return out
}

// Random fills a buffer with scale*Normal(seed, i), as Fill does.
func (r *Rig) Random(b *plan.Buffer, seed uint64, scale float64) graph.Tensor {
	r.t.Helper()
	return r.Fill(b, func(i int) float64 { return scale * Normal(seed, i) })
}

// Normal is element i of a seeded sequence with mean 0 and variance 1: the sum
// of four uniform numbers, which is bell-shaped and quick.
func Normal(seed uint64, i int) float64 {
	x := (seed*0xd1342543de82ef95 + uint64(i) + 1) * 0x9e3779b97f4a7c15 // then SplitMix64's mixer
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	x ^= x >> 31
	sum := int(x&0xffff + x>>16&0xffff + x>>32&0xffff + x>>48)
	return float64(sum-2*0xffff) * (1.7320508075688772 / 65536)
}

// Read copies a buffer to the host.
func (r *Rig) Read(b *plan.Buffer) graph.Tensor {
	r.t.Helper()
	return r.ReadPart(b, 0, b.Len)
}

// ReadPart copies n elements of a buffer to the host, starting at element from.
func (r *Rig) ReadPart(b *plan.Buffer, from, n int) graph.Tensor {
	r.t.Helper()
	out, p := flat(b.DType, n), r.Address(b).Add(from*b.DType.Size())
	r.Do(func() error { return r.Card.Stream.Download(out.Bytes, p) })
	return out
}

// Parallel calls f for every i below n, on all cores.
func Parallel(n int, f func(i int)) {
	workers := min(n, runtime.GOMAXPROCS(0))
	var wg sync.WaitGroup
	for w := range workers {
		wg.Go(func() {
			for i := w; i < n; i += workers {
				f(i)
			}
		})
	}
	wg.Wait()
}

// RelativeError is ‖got − want‖ / ‖want‖, or ‖got‖ if want is zero. It is +Inf if
// either holds a NaN, so that a test against any bound fails.
func RelativeError(got, want []float64) float64 {
	var difference, norm float64
	for i, w := range want {
		if got[i] != w { // equal infinities agree
			difference += (got[i] - w) * (got[i] - w)
		}
		if !math.IsInf(w, 0) {
			norm += w * w
		}
	}
	if norm == 0 {
		norm = 1
	}
	if math.IsNaN(difference) {
		return math.Inf(1)
	}
	return math.Sqrt(difference / norm)
}
