package driver

import (
	"errors"
	"slices"
	"time"
)

// Time calls queue, which puts work on s, runs times, and returns the device's
// time for each call in ascending order.
//
// Before each call it queues a write over several times the L2 cache. That
// evicts the operands, and keeps the card busy while the host queues the work,
// so launch latency counts only where the host cannot keep up.
func (c *Context) Time(s Stream, runs int, queue func() error) (times []time.Duration, err error) {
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
	for pair := range slices.Chunk(events, 2) {
		if err := errors.Join(s.Fill(flush, 0, flushBytes), s.Record(pair[0]), queue(), s.Record(pair[1])); err != nil {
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
	slices.Sort(times)
	return times, nil
}
