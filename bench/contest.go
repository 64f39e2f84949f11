package main

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

const (
	// rounds is how many times the contenders of a case take turns, so that a card's drift hits all alike.
	rounds = 3
	// mostAlive bounds the peers that have compiled and wait, each with gigabytes on the host and on the card.
	mostAlive = 20
)

// contender is fusegraph or a peer on one case, ready to be timed unless it has failed.
type contender struct {
	measurement
	round   func() (micros float64, err error)
	after   func() error // if not nil, it follows the last round
	release func() error // nil if nothing is held
}

// fail keeps the first error, and releases what the contender holds. A nil error changes nothing.
func (c *contender) fail(err error) {
	if err != nil && c.Failure == "" {
		c.Micros, c.Rounds, c.Failure = 0, nil, err.Error()
		c.close()
	}
}

func (c *contender) close() {
	if release := c.release; release != nil {
		c.release = nil
		c.fail(release())
	}
}

// race times the contenders in turns, and closes them. One that is alone gets one round.
func race(all ...*contender) {
	count := rounds
	if len(all) == 1 {
		count = 1
	}
	for range count {
		for _, c := range all {
			if c.Failure == "" {
				micros, err := c.round()
				c.Rounds = append(c.Rounds, micros)
				c.Micros = median(c.Rounds)
				c.fail(err)
			}
		}
	}
	for _, c := range all {
		if c.Failure == "" && c.after != nil {
			c.fail(c.after())
		}
		c.close()
	}
}

func median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }

// speedUp is the median of the rounds' ratios.
func speedUp(own, peer measurement) float64 {
	if len(own.Rounds) == 0 || len(own.Rounds) != len(peer.Rounds) {
		return peer.Micros / own.Micros
	}
	ratios := make([]float64, len(own.Rounds))
	for i := range ratios {
		ratios[i] = peer.Rounds[i] / own.Rounds[i]
	}
	return median(ratios)
}

// contest is a case in one mode.
type contest struct {
	here []func() *contender // those that run in this process, fusegraph first
	jobs []job
	// judge, if not nil, compares fusegraph's results with a peer's.
	judge func(own, peer *contender)
}

// hold runs the contests. The peers of several compile side by side, and all else happens on an idle machine.
func hold(contests []contest, p *python, found func(measurement)) {
	left := p.limit
	for len(contests) > 0 {
		count, alive := 1, len(contests[0].jobs)
		for ; count < len(contests) && alive+len(contests[count].jobs) <= mostAlive; count++ {
			alive += len(contests[count].jobs)
		}
		start := time.Now()
		peers := prepareAll(contests[:count], p, start.Add(left))
		left -= time.Since(start)
		for i, c := range contests[:count] {
			c.settle(peers[i], found)
		}
		contests = contests[count:]
	}
}

func prepareAll(contests []contest, p *python, deadline time.Time) [][]*contender {
	var preparing sync.WaitGroup
	peers := make([][]*contender, len(contests))
	for i, c := range contests {
		peers[i] = make([]*contender, len(c.jobs))
		for k, j := range c.jobs {
			preparing.Go(func() { peers[i][k] = p.prepare(j, deadline) })
		}
	}
	preparing.Wait()
	return peers
}

func (c contest) settle(peers []*contender, found func(measurement)) {
	var all []*contender
	for _, prepare := range c.here {
		all = append(all, prepare())
	}
	for _, peer := range peers {
		if c.judge != nil && all[0].Failure == "" && peer.Failure == "" {
			c.judge(all[0], peer)
		}
	}
	all = append(all, peers...)
	race(all...)
	for _, one := range all {
		found(one.measurement)
	}
}
