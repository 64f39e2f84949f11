package ranks

import (
	"errors"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// Simulated returns a world for each of several goroutines, which act as launched processes do.
func Simulated(device target.Device, size int) []*World {
	h := newHub()
	stop := sync.OnceFunc(func() { close(h.stopped) })
	worlds := make([]*World, size)
	for rank := range worlds {
		worlds[rank] = Launched(device, rank, size, func(time.Duration) (Link, error) { return hubLink{h, stop, device, rank}, nil })
	}
	return worlds
}

type hubLink struct {
	*hub
	stop   func()
	device target.Device
	rank   int
}

func (l hubLink) Compile(p *plan.Plan, m mesh.Mesh) (target.Executable, error) {
	return l.device.Compile(l.onHost(p, m, l.rank))
}

func (l hubLink) Within(timeout time.Duration, f func() error) error {
	defer time.AfterFunc(timeout, l.stop).Stop()
	err := f()
	if errors.Is(err, errStopped) {
		return errors.New("timed out")
	}
	return err
}

func (hubLink) Close(time.Duration) error { return nil }
