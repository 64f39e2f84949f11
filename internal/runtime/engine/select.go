package engine

import (
	"errors"

	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
	"github.com/fusegraph/fusegraph/lower"
)

// Planning leaves the device alone, since many plans never run. So what only the device can
// tell is learnt while a plan loads. The target remembers it, and the kernels are selected again.

// tune times the candidates of the plan's steps, if tuning is on, and selects the fastest.
func (c *Compiled) tune() error {
	card, ok := c.settings.Device.(gpu.Device)
	if !ok {
		return nil
	}
	if tuned, err := card.Tune(c.Plan, c.settings.Tuning); err != nil || !tuned {
		return err
	}
	return lower.Select(c.Plan, c.settings.Target)
}

// build makes the executable. A device notes all its refusals in one attempt, so a second is enough.
func (c *Compiled) build() error {
	err := c.buildOnce()
	if !errors.Is(err, target.ErrRefused) {
		return err
	}
	if err := lower.Select(c.Plan, c.settings.Target); err != nil {
		return err
	}
	return c.buildOnce()
}

func (c *Compiled) buildOnce() (err error) {
	if c.ranks == nil {
		c.executable, err = c.settings.Device.Compile(c.Plan)
	} else {
		c.executable, err = c.settings.World.Load(c.ranks)
	}
	return err
}
