package checkpoint

import (
	"encoding/binary"
	"slices"
)

// sample holds 1.5 and -2 in each element type.
func sample() []byte {
	header := `{"f32":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"f16":{"dtype":"F16","shape":[2],"data_offsets":[8,12]},` +
		`"bf16":{"dtype":"BF16","shape":[2],"data_offsets":[12,16]}}`
	data := []byte{0, 0, 0xc0, 0x3f, 0, 0, 0, 0xc0, 0, 0x3e, 0, 0xc0, 0xc0, 0x3f, 0, 0xc0}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}
