package parallel

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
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

// Each waits for all the others, so none may be left behind one that is running.
func TestGoStartsEveryHelper(t *testing.T) {
	for _, n := range []int{1, 7, 2 * cap(waiting)} {
		var started sync.WaitGroup
		var passed atomic.Int64
		started.Add(n)
		for range n {
			Go(func() {
				started.Done()
				started.Wait()
				passed.Add(1)
			})
		}
		for deadline := time.Now().Add(time.Minute); passed.Load() < int64(n); time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%d of %d helpers have run", passed.Load(), n)
			}
		}
	}
}
