package cuda

import (
	"math/rand/v2"
	"testing"
)

// ancestry gives, for each task, all those that it waits for.
func ancestry(after [][]int) []map[int]bool {
	follows := make([]map[int]bool, len(after))
	for i := range after {
		follows[i] = map[int]bool{}
		for _, j := range after[i] {
			follows[i][j] = true
			for k := range follows[j] {
				follows[i][k] = true
			}
		}
	}
	return follows
}

func TestCollectivesRunBesideLargeTasks(t *testing.T) {
	at := func(i int) []span { return []span{{from: i, to: i + 1}} }
	follows := ancestry(beside([]footprint{
		{writes: at(0), barrier: true},
		{reads: at(0), writes: at(1), collective: true},
		{writes: at(2), barrier: true},
		{reads: at(2), writes: at(3), collective: true},
		{writes: at(4), barrier: true},
		{reads: at(1), barrier: true},
	}))
	for pair, want := range map[[2]int]bool{{1, 0}: true, {2, 1}: false, {3, 1}: true, {3, 2}: true, {4, 1}: false, {4, 3}: false, {5, 1}: true, {5, 3}: false} {
		if got := follows[pair[0]][pair[1]]; got != want {
			t.Errorf("task %d waits for task %d: %v, want %v", pair[0], pair[1], got, want)
		}
	}
}

func TestCollectivesKeepTheirOrderAndTheirMemory(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	somewhere := func() []span {
		from := r.IntN(200)
		return []span{{from: from, to: from + 1 + r.IntN(5)}}
	}
	tasks := make([]footprint, 8*window)
	for i := range tasks {
		kind := r.IntN(100)
		tasks[i] = footprint{reads: somewhere(), writes: somewhere(), barrier: kind < 2, collective: kind >= 80}
	}
	for i, follows := range ancestry(beside(tasks)) {
		for j, earlier := range tasks[:i] {
			if (tasks[i].overlaps(earlier) || tasks[i].collective && earlier.collective) && !follows[j] {
				t.Fatalf("task %d does not wait for task %d", i, j)
			}
		}
	}
}
