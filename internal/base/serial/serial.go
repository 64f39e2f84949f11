// Package serial numbers a graph's nodes and values, and keeps tables by those
// numbers. A pass visits them nearly in order, so such a table stays in the
// processor's cache on a graph of any size, where a hash table does not.
package serial

// Number is embedded in a key. It adds nothing to what the key's type exports.
type Number int

func (n Number) serial() int { return int(n) }

// Key is a pointer to something that has a Number.
type Key interface {
	comparable
	serial() int
}

const pageLen = 64

type slot[K Key, V any] struct {
	key   K
	value V
}

// Map is a table whose size follows the greatest number among its keys. Keys may
// share a number: two, as from a graph and its copy, are still fast. The zero Map is empty.
type Map[K Key, V any] struct {
	pages [][2]*[pageLen]slot[K, V]
	rest  map[K]*V
}

// At returns the place of k's value, which starts as zero and never moves.
func (m *Map[K, V]) At(k K) *V {
	var none K
	i := k.serial()
	for len(m.pages) <= i/pageLen {
		m.pages = append(m.pages, [2]*[pageLen]slot[K, V]{})
	}
	ways := &m.pages[i/pageLen]
	for w := range ways {
		if ways[w] == nil {
			ways[w] = new([pageLen]slot[K, V])
		}
		s := &ways[w][i%pageLen]
		if s.key == none {
			s.key = k
		}
		if s.key == k {
			return &s.value
		}
	}
	if m.rest == nil {
		m.rest = map[K]*V{}
	}
	if m.rest[k] == nil {
		m.rest[k] = new(V)
	}
	return m.rest[k]
}

// Get returns k's value, or zero if it has none.
func (m *Map[K, V]) Get(k K) V { return *m.At(k) }

// Set gives k a value.
func (m *Map[K, V]) Set(k K, v V) { *m.At(k) = v }
