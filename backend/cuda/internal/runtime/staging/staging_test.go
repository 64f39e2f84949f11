package staging

import (
	"slices"
	"testing"
)

func TestChunksCutAcrossPieces(t *testing.T) {
	pieces := []Piece{{0, []byte("abc")}, {4, nil}, {5, []byte("defgh")}, {12, []byte("i")}}
	chunk := Piece{2, []byte("......")}
	overlaps(chunk, pieces, func(staged, host []byte) { copy(staged, host) })
	if got := string(chunk.Data); got != "c..def" {
		t.Errorf("staged %q, want c..def", got)
	}
}

func TestChunksJoinOnlyNeighbours(t *testing.T) {
	const far = 1024
	got := chunks([]Piece{{0, make([]byte, 4)}, {256, make([]byte, 256)}, {768, nil}, {far, make([]byte, chunkBytes+1)}})
	if want := []span{{0, 512}, {far, far + chunkBytes}, {far + chunkBytes, far + chunkBytes + 1}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
