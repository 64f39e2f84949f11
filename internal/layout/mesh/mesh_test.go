package mesh

import (
	"slices"
	"strings"
	"testing"
)

func TestShards(t *testing.T) {
	m := Mesh{{"dp", 2}, {"tp", 2}}
	spec := func(shape []int, entries ...string) Spec {
		s, err := m.Spec(shape, entries)
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	for _, c := range []struct {
		spec   Spec
		shape  []int
		format string
		shards [4]string
	}{
		{spec([]int{2, 4}, "dp"), []int{2, 4}, "(dp,-)", [4]string{"abcd", "abcd", "efgh", "efgh"}},
		{spec([]int{2, 4}, "tp", "dp"), []int{2, 4}, "(tp,dp)", [4]string{"ab", "ef", "cd", "gh"}},
		{spec([]int{8}, "tp+dp"), []int{8}, "(tp+dp)", [4]string{"ab", "ef", "cd", "gh"}},
		{spec([]int{4, 2}, "dp", "tp"), []int{8}, "(dp+2+tp)", [4]string{"ac", "bd", "eg", "fh"}},
		{Spec{1: {3, RatioOf([]int{4, 2})}}, []int{2, 6}, "(-,tp[2:1])", [4]string{"abeghk", "cdfijl", "abeghk", "cdfijl"}},
	} {
		whole := []byte("abcdefghijkl"[:length(c.shape)])
		if got := m.Format(c.spec, c.shape); got != c.format || !m.Fits(c.spec, c.shape) {
			t.Errorf("got %s, want %s, which fits", got, c.format)
		}
		pasted := make([]byte, len(whole))
		for rank, want := range c.shards {
			shard := make([]byte, length(m.Local(c.spec, c.shape)))
			if m.Cut(shard, whole, c.spec, rank, 1); string(shard) != want {
				t.Errorf("%s: rank %d holds %q, want %q", c.format, rank, shard, want)
			}
			m.Paste(pasted, shard, c.spec, rank, 1)
		}
		if !slices.Equal(pasted, whole) {
			t.Errorf("%s: the shards give %q", c.format, pasted)
		}
	}
}

func TestGroups(t *testing.T) {
	m := Mesh{{"a", 2}, {"b", 3}, {"c", 2}}
	if got, want := m.Group(9, []int{0, 2}), []int{2, 3, 8, 9}; !slices.Equal(got, want) {
		t.Errorf("got the group %v, want %v", got, want)
	}
}

func TestBadMeshes(t *testing.T) {
	for want, m := range map[string]Mesh{
		`two axes named "a"`: {{"a", 2}, {"a", 2}}, "size 0": {{"a", 0}}, `named ""`: {{"", 2}}, `named "a+b"`: {{"a+b", 2}},
		"at most 1048576 ranks": {{"a", 1 << 20}, {"b", 1 << 20}}, "at most 8 axes": make(Mesh, MaxAxes+1),
	} {
		if err := m.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v for %v, want one that mentions %s", err, m, want)
		}
	}
}
