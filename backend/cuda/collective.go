package cuda

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// peers is the other ranks that an executable's collectives reach.
type peers struct {
	link        *link
	mesh        mesh.Mesh
	collectives []*collective
}

// collective is the work of a task that NCCL runs.
type collective struct {
	*plan.Collective
	link  *link
	group []int
}

// collective readies a step's work. p is nil for a plan that was compiled without a link.
func (p *peers) collective(w *plan.Collective) (*collective, error) {
	if p == nil {
		return nil, errors.New("a collective needs the other ranks of a mesh")
	}
	c := &collective{w, p.link, p.mesh.Group(p.link.job.Rank, w.Axes)}
	p.collectives = append(p.collectives, c)
	return c, nil
}

// connect makes the groups' communicators, which allocates, and so cannot wait for a recording to need them.
func (p *peers) connect() error {
	for _, c := range p.collectives {
		if _, err := p.link.Comm(c.group); err != nil {
			return err
		}
	}
	return nil
}

func (c *collective) Queue(s driver.Stream, at launch.Addresses) error {
	comm, err := c.link.Comm(c.group)
	if err != nil {
		return err
	}
	return comm.Queue(s, c.Collective, at.Buffer(c.In), at.Buffer(c.Out))
}

// replay runs a graph, unless the link is broken, and waits for it. A later
// allocation would wait for it too, and might hold up NCCL's own threads.
func (p *peers) replay(g *driver.Graph) error {
	if err := p.link.Err(); err != nil {
		return err
	}
	stream := p.link.device.card.Stream
	if err := errors.Join(stream.Replay(g), stream.Synchronize()); err != nil {
		return p.desert(err)
	}
	return p.link.Err() // an aborted collective ends with nothing received
}

// desert breaks the link, if there is one, when this rank cannot run collectives that the others have begun.
func (p *peers) desert(cause error) error {
	if p != nil {
		p.link.Abort(fmt.Errorf("rank %d had to leave the other ranks: %w", p.link.job.Rank, cause))
	}
	return cause
}

// drain replays the segments that a failure has cut off, on whatever their
// operands hold, since the other ranks wait for the collectives in them.
func (e *executable) drain(r *recording, first int) (err error) {
	for i := first; e.peers != nil && i < len(e.segments) && err == nil; i++ {
		err = e.launch(r, i)
	}
	return err
}

// beside is dependencies for tasks among which some are collectives. Those form
// a branch of their own, in order, which barriers do not hold up and which
// holds up only the tasks that touch its memory.
func beside(tasks []footprint) [][]int {
	var local, chain []int
	var footprints []footprint
	for i, f := range tasks {
		if !f.collective {
			local, footprints = append(local, i), append(footprints, f)
		}
	}
	after := make([][]int, len(tasks))
	for k, earlier := range dependencies(footprints) {
		tasks[local[k]].barrier = footprints[k].barrier
		for _, j := range earlier {
			after[local[k]] = append(after[local[k]], local[j])
		}
	}
	for i, f := range tasks {
		for _, j := range slices.Backward(chain) {
			if f.collective || f.overlaps(tasks[j]) {
				after[i] = append(after[i], j)
				break
			}
		}
		if f.collective {
			after[i], chain = append(after[i], sharers(tasks[:i], f)...), append(chain, i)
		}
	}
	return straightened(after, tasks)
}

// sharers lists enough of the tasks that compute for f to follow all those whose memory it overlaps.
func sharers(tasks []footprint, f footprint) (found []int) {
	for j, g := range slices.Backward(tasks) {
		if !g.collective && f.overlaps(g) {
			found = append(found, j)
		}
		if g.barrier && len(found) > 0 {
			break
		}
	}
	return found
}
