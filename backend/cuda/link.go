package cuda

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/nccl"
	"github.com/fusegraph/fusegraph/internal/launcher"
	"github.com/fusegraph/fusegraph/internal/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/ranks"
)

const (
	// watchPeriod is how often a wait for other ranks asks NCCL whether one was lost.
	watchPeriod = 20 * time.Millisecond
	// abortGrace is how long aborted work gets to drain, before it is left behind.
	abortGrace = 2 * time.Second
)

// link is a device's place among the ranks of a job.
type link struct {
	device *device
	job    *launcher.Job

	mu     sync.Mutex
	comms  []communicator // the whole job's first; all ranks make theirs in one order
	broken error
}

type communicator struct {
	*nccl.Comm
	group []int
}

func (d *device) Join(job *launcher.Job, timeout time.Duration) (ranks.Link, error) {
	if _, err := nccl.Version(); err != nil {
		return nil, err
	}
	deadline := time.Now().Add(timeout)
	var id nccl.ID
	if job.Rank == 0 {
		if err := d.card.Do(func() (err error) {
			id, err = nccl.NewID()
			return err
		}); err != nil {
			return nil, err
		}
	}
	if err := job.HandOver(id[:], timeout); err != nil {
		return nil, err
	}
	l := &link{device: d, job: job}
	if err := l.Within(time.Until(deadline), func() error {
		world, err := nccl.Join(id, job.Rank, job.Size)
		if err == nil {
			l.keep(l.everyone(), world)
		}
		return err
	}); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *link) everyone() []int { return mesh.Mesh{{Size: l.job.Size}}.Group(0, []int{0}) }

func (l *link) keep(group []int, c *nccl.Comm) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.broken != nil { // it was made too late
		c.Abort()
		return
	}
	l.comms = append(l.comms, communicator{c, group})
}

func (l *link) find(group []int) (*nccl.Comm, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.comms, func(c communicator) bool { return slices.Equal(c.group, group) }); i >= 0 {
		return l.comms[i].Comm, l.broken
	}
	return nil, l.broken
}

// comm returns a group's communicator. The first call for a group waits for every rank of the job.
func (l *link) comm(group []int) (*nccl.Comm, error) {
	if c, err := l.find(group); c != nil || err != nil {
		return c, err
	}
	world, err := l.find(l.everyone())
	if err != nil {
		return nil, err
	}
	c, err := world.Split(group, slices.Index(group, l.job.Rank))
	if err == nil {
		l.keep(group, c)
	}
	return c, err
}

func (l *link) Compile(p *plan.Plan, m mesh.Mesh) (backend.Executable, error) {
	return l.device.compile(p, &peers{link: l, mesh: m})
}

// Within runs f on a goroutine of its own, since neither NCCL nor the driver has a wait that times out.
func (l *link) Within(timeout time.Duration, f func() error) error {
	if err := l.check(); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- l.device.card.Do(f) }()
	watch := time.NewTicker(watchPeriod)
	defer watch.Stop()
	for deadline := time.Now().Add(timeout); ; {
		select {
		case err := <-done:
			// A kernel whose connection was lost may end early, with nothing received.
			if lost := l.check(); lost != nil {
				return lost
			}
			return err
		case <-watch.C:
		}
		if time.Now().After(deadline) {
			l.abort(fmt.Errorf("rank %d waited %v for the other ranks: one has died, has stalled, or needs a longer WithMeshTimeout", l.job.Rank, timeout.Round(time.Millisecond)))
		}
		if err := l.check(); err != nil {
			select {
			case <-done:
			case <-time.After(abortGrace):
			}
			return err
		}
	}
}

// check returns why the link is broken, and breaks it if NCCL has lost a rank.
func (l *link) check() error {
	l.mu.Lock()
	var lost error
	for _, c := range l.comms {
		lost = errors.Join(lost, c.Err())
	}
	l.mu.Unlock()
	if lost != nil {
		l.abort(fmt.Errorf("rank %d lost another rank: %w", l.job.Rank, lost))
	}
	return l.failure()
}

func (l *link) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.broken
}

// abort breaks the link, and makes the kernels that wait for other ranks exit.
func (l *link) abort(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.broken == nil {
		l.broken = cause
	}
	for _, c := range l.comms {
		c.Abort()
	}
	l.comms = nil
}

func (l *link) Close(timeout time.Duration) error {
	l.mu.Lock()
	comms := l.comms
	l.comms = nil
	l.mu.Unlock()
	if comms == nil { // they were aborted, and the cause has been reported
		return nil
	}
	return l.Within(timeout, func() (err error) {
		for _, c := range slices.Backward(comms) {
			err = errors.Join(err, c.Destroy())
		}
		return err
	})
}
