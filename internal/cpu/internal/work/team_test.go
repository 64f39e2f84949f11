package work

import (
	"runtime"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/internal/base/philox"
)

// tally counts how often each task ran, and notes who ran it.
type tally struct {
	counts  []int
	workers []*Worker
}

func (j *tally) Task(w *Worker, i int) {
	j.counts[i]++
	j.workers[i] = w
	if i%7 == 0 {
		runtime.Gosched()
	}
}

func TestEachTaskRunsOnce(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	team := newTeam(0, 0)
	defer team.Close()
	for run := range 600 {
		threads, tasks := 1+run/20%6, 1+run*13%50
		runtime.GOMAXPROCS(threads)
		if run%50 == 0 {
			time.Sleep(2 * parallel.Patience) // so that jobs also meet helpers that have left, or are leaving
		}
		job := &tally{make([]int, tasks), make([]*Worker, tasks)}
		team.Begin(philox.State{})
		team.Do(job, tasks, 100*parallelCycles)
		for i, count := range job.counts {
			if count != 1 || threads == 1 && job.workers[i] != team.first {
				t.Fatalf("run %d on %d threads: task %d ran %d times, last on %p", run, threads, i, count, job.workers[i])
			}
		}
	}
}

func TestSmallWorkStaysWithTheCaller(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	team, job := newTeam(0, 0), &tally{make([]int, 9), make([]*Worker, 9)}
	team.Do(job, 9, parallelCycles-1)
	if n := len(*team.workers.Load()); n != 1 || job.counts[8] != 1 {
		t.Errorf("the team has %d workers, and the last task ran %d times", n, job.counts[8])
	}
}
