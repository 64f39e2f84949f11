package checkpoint

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"

	"github.com/nlpodyssey/safetensors"

	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// maxHeader is the format's own limit.
const maxHeader = 100_000_000

// entry says where one tensor lies.
type entry struct {
	path          string
	dtype         safetensors.DType
	shape         []int
	offset, bytes int64
}

var widen = map[safetensors.DType]func([]byte) float32{
	safetensors.F32:  func(b []byte) float32 { return math.Float32frombits(binary.LittleEndian.Uint32(b)) },
	safetensors.F16:  func(b []byte) float32 { return mem.FromF16(binary.LittleEndian.Uint16(b)) },
	safetensors.BF16: func(b []byte) float32 { return mem.FromBF16(binary.LittleEndian.Uint16(b)) },
}

func readEntries(path string) (entries map[string]entry, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	return parseHeader(path, f, info.Size())
}

// parseHeader reads only the header, and checks every tensor against the size of the file.
// The library's own reader wants the whole file in memory, and does not say which tensor is cut off.
func parseHeader(path string, r io.Reader, size int64) (map[string]entry, error) {
	var length uint64
	if err := binary.Read(r, binary.LittleEndian, &length); err != nil || length > maxHeader || int64(length)+8 > size {
		return nil, errors.New("it is not a safetensors file, or is cut off in its header")
	}
	var header safetensors.Metadata
	if err := json.NewDecoder(io.LimitReader(r, int64(length))).Decode(&header); err != nil {
		return nil, fmt.Errorf("its header is damaged: %w", err)
	}
	start, tensors, entries := int64(length)+8, header.Tensors(), map[string]entry{}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		t := tensors[name]
		from, to := t.DataOffsets[0], t.DataOffsets[1]
		if from > to || to > uint64(size-start) {
			return nil, fmt.Errorf("tensor %q takes bytes %d to %d of %d: the file is cut off; fetch it again", name, from, to, size-start)
		}
		e, bytes := entry{path, t.DType, nil, start + int64(from), int64(to - from)}, float64(t.DType.Size())
		for _, d := range t.Shape {
			e.shape, bytes = append(e.shape, int(min(d, math.MaxInt))), bytes*float64(d)
		}
		if bytes != float64(e.bytes) {
			return nil, fmt.Errorf("tensor %q has %d bytes, which is not %v of shape %v", name, e.bytes, t.DType, t.Shape)
		}
		entries[name] = e
	}
	return entries, nil
}

func (e entry) read() (data []float32, err error) {
	f, err := os.Open(e.path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	raw, size, convert := make([]byte, e.bytes), int(e.dtype.Size()), widen[e.dtype]
	if _, err := f.ReadAt(raw, e.offset); err != nil {
		return nil, err
	}
	data = make([]float32, len(raw)/size)
	for i := range data {
		data[i] = convert(raw[i*size:])
	}
	return data, nil
}
