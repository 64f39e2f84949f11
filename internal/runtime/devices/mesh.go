package devices

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/dist/launcher"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// maxInProcess bounds the ranks of one process, each of which has a plan and an arena.
const maxInProcess = 1024

// ChooseOnMesh is Choose for the ranks of m that this process runs. If it only
// plans, it needs no launcher, and Choice.World is nil.
func ChooseOnMesh(name, arch string, m mesh.Mesh, runs bool) (Choice, error) {
	if arch != "" {
		return Choose(name, arch)
	}
	job, err := launcher.Find(os.Getenv)
	if err != nil {
		return Choice{}, err
	}
	var c Choice
	if job != nil {
		c, err = chooseLaunched(name, m, job)
	} else {
		c, err = Choose(name, "")
	}
	card, onGPU := c.Device.(gpu.Device)
	switch {
	case err != nil || !runs:
	case job != nil && job.Size > 1:
		c.World = worldOf(card, job.Size, job)
	case onGPU && m.Size() > 1:
		err = fmt.Errorf("the mesh (%v) has %d ranks, but no launcher started this process, so the world size is 1. "+
			`Start one process for each GPU with torchrun, mpirun or srun, or try the layout in one process with WithDevice("cpu")`, m, m.Size())
	case m.Size() > maxInProcess:
		err = fmt.Errorf("the mesh (%v) has %d ranks, and one process runs at most %d; Explain describes a mesh of any size", m, m.Size(), maxInProcess)
	default:
		c.World = worldOf(c.Device, m.Size(), nil)
	}
	return c, err
}

// chooseLaunched opens the GPU of a process that a launcher started.
func chooseLaunched(name string, m mesh.Mesh, job *launcher.Job) (Choice, error) {
	kind, _, err := parse(name)
	switch {
	case err != nil:
		return Choice{}, err
	case job.Size != m.Size():
		return Choice{}, fmt.Errorf("the mesh (%v) has %d ranks, but the world size from %s is %d", m, m.Size(), job.Launcher, job.Size)
	case kind == "cpu":
		return Choice{}, fmt.Errorf("%s started this process, but the device is the CPU, where one process runs every rank: start it without a launcher", job.Launcher)
	case name == kind:
		// A scheduler may show each process only its own GPU.
		if name = fmt.Sprint("cuda:", job.LocalRank); cuda.Count() == 1 {
			name = "cuda:0"
		}
	}
	c, err := Choose(name, "")
	if err != nil {
		err = fmt.Errorf("%s started this process as rank %d, which needs a GPU; on the CPU, start it without a launcher: %w", job.Launcher, job.Rank, err)
	}
	return c, err
}

type worldKey struct {
	device target.Device
	size   int
}

// worlds lets the machines of a process share their resident shards, and one connection.
var worlds = struct {
	sync.Mutex
	known map[worldKey]*ranks.World
}{known: map[worldKey]*ranks.World{}}

// worldOf takes a nil job if this process runs every rank.
func worldOf(device target.Device, size int, job *launcher.Job) *ranks.World {
	worlds.Lock()
	defer worlds.Unlock()
	key := worldKey{device, size}
	switch {
	case worlds.known[key] != nil:
	case job == nil:
		worlds.known[key] = ranks.InProcess(device, size)
	default:
		worlds.known[key] = ranks.Launched(device, job.Rank, size, func(timeout time.Duration) (ranks.Link, error) {
			return cuda.Join(device, job, timeout)
		})
	}
	return worlds.known[key]
}
