package resident

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// Read calls f with the current elements of v, in row-major order. Copies on devices stay current.
func Read(v G.Value, f func(data []byte) error) error {
	return visit(v, reading, func(plain G.Value) error {
		data, err := gvalue.Bytes(plain)
		if err != nil {
			return err
		}
		return f(data)
	})
}

// Overwrite stores row-major data in v. The next run of every machine sees it, also where v is resident.
func Overwrite(v G.Value, data []byte) error {
	return visit(v, writing, func(plain G.Value) error { return gvalue.Store(plain, data) })
}

func visit(v G.Value, u use, f func(plain G.Value) error) error {
	if dense, ok := v.(*tensor.Dense); ok {
		v = &handle{Tensor: dense, backing: &backing{own: dense}}
	}
	if h, ok := v.(*handle); ok {
		return h.try(u, func(d *tensor.Dense) error { return f(d) })
	}
	return f(v)
}
