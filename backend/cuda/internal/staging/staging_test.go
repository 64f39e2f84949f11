package staging

import "testing"

func TestChunksCutAcrossPieces(t *testing.T) {
	pieces := []Piece{{0, []byte("abc")}, {4, nil}, {5, []byte("defgh")}, {12, []byte("i")}}
	chunk := Piece{2, []byte("......")}
	overlaps(chunk, pieces, func(staged, host []byte) { copy(staged, host) })
	if got := string(chunk.Data); got != "c..def" {
		t.Errorf("staged %q, want c..def", got)
	}
}
