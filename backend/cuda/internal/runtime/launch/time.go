package launch

import (
	"errors"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
)

// Median records what queue puts on a stream as a CUDA graph, replays it with a
// cold L2 cache for about the given time, and returns the median.
func (c *Card) Median(budget time.Duration, queue func(driver.Stream) error) (median time.Duration, err error) {
	const warmups, fewest, most = 3, 7, 200
	var g driver.Graph
	if err := c.Record(&g, queue); err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, g.Destroy()) }()
	replay := func() error { return c.Stream.Replay(&g) }
	times, err := c.Time(c.Stream, warmups, replay)
	if err != nil {
		return 0, err
	}
	if times, err = c.Time(c.Stream, min(max(int(budget/(times[0]+1)), fewest), most), replay); err != nil {
		return 0, err
	}
	return times[len(times)/2], nil
}
