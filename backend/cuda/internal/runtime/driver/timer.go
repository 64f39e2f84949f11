package driver

import (
	"errors"
	"slices"
	"time"
)

// Time is Laps for work that repeats, with the times in ascending order.
func (c *Context) Time(s Stream, runs int, queue func() error) ([]time.Duration, error) {
	times, err := c.Laps(s, runs, func(int) error { return queue() })
	slices.Sort(times)
	return times, err
}

// Laps calls queue, which puts work on s, for each number below runs, and
// returns the device's time for each call.
//
// Before each call it queues a write over several times the L2 cache. That
// evicts the operands, and keeps the card busy while the host queues the work,
// so launch latency counts only where the host cannot keep up.
func (c *Context) Laps(s Stream, runs int, queue func(int) error) (times []time.Duration, err error) {
	flushBytes := max(256<<20, 4*c.L2Bytes)
	flush, err := c.Alloc(flushBytes)
	if err != nil {
		return nil, err
	}
	var events []Event
	defer func() {
		err = errors.Join(err, s.Synchronize(), c.Free(flush))
		for _, e := range events {
			err = errors.Join(err, e.Destroy())
		}
	}()
	for range 2 * runs {
		e, err := NewEvent(true)
		if err != nil {
			return nil, err
		}
		events = append(events, e)
	}
	for i := range runs {
		if err := errors.Join(s.Fill(flush, 0, flushBytes), s.Record(events[2*i]), queue(i), s.Record(events[2*i+1])); err != nil {
			return nil, err
		}
	}
	if err := s.Synchronize(); err != nil {
		return nil, err
	}
	for pair := range slices.Chunk(events, 2) {
		d, err := pair[1].Since(pair[0])
		if err != nil {
			return nil, err
		}
		times = append(times, d)
	}
	return times, nil
}
