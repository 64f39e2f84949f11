package lists

import (
	"reflect"
	"strconv"
	"testing"
)

func TestOrderIsKept(t *testing.T) {
	for name, c := range map[string]struct{ got, want any }{
		"Iota":         {Iota(3), []int{0, 1, 2}},
		"Map":          {Map([]int{2, 1}, strconv.Itoa), []string{"2", "1"}},
		"Join":         {Join([]int{2, 1}, ",", strconv.Itoa), "2,1"},
		"Join of none": {Join(nil, ",", strconv.Itoa), ""},
		"Unique":       {Unique([]int{3, 1, 3, 2, 1}), []int{3, 1, 2}},
		"GroupBy":      {GroupBy([]int{5, 2, 3, 8, 1}, func(x int) int { return x % 2 }), [][]int{{5, 3, 1}, {2, 8}}},
	} {
		if !reflect.DeepEqual(c.got, c.want) {
			t.Errorf("%s: got %v, want %v", name, c.got, c.want)
		}
	}
}
