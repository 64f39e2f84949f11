package parallel

import (
	"runtime"
	"slices"
	"sync"
	"testing"
)

func TestLoopsThatMeetEachVisitEveryNumberOnce(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var callers sync.WaitGroup
	for range 3 {
		callers.Go(func() {
			for n := range 40 {
				visits := make([]int, 3*n)
				For(n, func(i int) { For(3, func(j int) { visits[3*i+j]++ }) })
				if !slices.Equal(visits, slices.Repeat([]int{1}, 3*n)) {
					t.Errorf("got the visits %v", visits)
				}
			}
		})
	}
	callers.Wait()
}

func TestRangesCoverEveryElementOnce(t *testing.T) {
	for _, n := range []int{0, 1, 2 * rangeBytes, 5*rangeBytes + 3} {
		visits := make([]byte, n)
		Bytes(n, func(from, to int) {
			for i := from; i < to; i++ {
				visits[i]++
			}
		})
		if !slices.Equal(visits, slices.Repeat([]byte{1}, n)) {
			t.Errorf("some of %d elements were not visited once", n)
		}
	}
}
