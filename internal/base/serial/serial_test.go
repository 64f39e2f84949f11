package serial

import "testing"

func TestKeysThatShareANumberStayApart(t *testing.T) {
	type key struct{ Number }
	var m Map[*key, int]
	places := map[*key]*int{}
	for i := range 1000 {
		k := &key{Number(i * 37 % 250)}
		if got := m.Get(k); got != 0 {
			t.Fatalf("a new key has the value %d", got)
		}
		m.Set(k, int(k.Number)+1)
		places[k] = m.At(k)
	}
	for k, place := range places {
		if m.At(k) != place || *place != int(k.Number)+1 {
			t.Fatalf("the value of key %d has moved or changed: %d", k.Number, m.Get(k))
		}
	}
}
