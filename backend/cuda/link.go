package cuda

import (
	"fmt"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/nccl"
	"github.com/fusegraph/fusegraph/internal/dist/launcher"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// link is a device's place among the ranks of a job.
type link struct {
	*nccl.World
	device *device
	job    *launcher.Job
}

// Join connects a device that Open gave to those of the job's other ranks, which must all call it.
func Join(card target.Device, job *launcher.Job, timeout time.Duration) (ranks.Link, error) {
	d, ok := card.(*device)
	if !ok {
		return nil, fmt.Errorf("NCCL connects GPUs, and the device is %s", card.Name())
	}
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
	world, err := nccl.Join(d.card, id, job.Rank, job.Size, time.Until(deadline))
	if err != nil {
		return nil, err
	}
	return &link{world, d, job}, nil
}

func (l *link) Compile(p *plan.Plan, m mesh.Mesh) (target.Executable, error) {
	return l.device.compile(p, &peers{link: l, mesh: m})
}
